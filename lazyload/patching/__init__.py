"""Stands in for torch.load and safetensors: `load`, `patch` and what `lazyload run` starts.

Every process under `lazyload run` imports `run`, `libraries` and `imports`, and with torch also
`loaders` and `overwrites`. These import the rest of lazyload only to stream a file.
"""
