"""Tells a thread that only polls from one that works, although both use the CPU."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import Iterator

_waits: dict[int, object] = {}


@contextmanager
def only_waiting() -> Iterator[None]:
    thread = threading.get_ident()
    _waits[thread] = object()
    try:
        yield
    finally:
        _waits.pop(thread, None)


def current_wait(thread: int) -> object:
    """Another object for each wait, and None between them."""
    return _waits.get(thread)
