"""Counts the engine's runs. Each ends with an empty queue, so many small ones are slow."""

from contextlib import contextmanager
from unittest import mock

from lazyload.core.extension import native


@contextmanager
def counted_runs():
    with mock.patch.object(native, "run", wraps=native.run) as run:
        yield run.call_args_list
