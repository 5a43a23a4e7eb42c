"""The folder that `lazyload run` puts first on PYTHONPATH."""
