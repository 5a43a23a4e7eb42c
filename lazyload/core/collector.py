"""Keeps the garbage collector out of loops that make an object per tensor.

The collector serves the whole process, so a pause must not last through a wait. Whatever may wait
for a rank, a server or a file's data is marked with `with_collector`.
"""

from __future__ import annotations

import gc
import os
import threading
from contextlib import contextmanager
from functools import wraps
from typing import Any, Callable, Iterator, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.RLock()
_pauses: set[object] = set()
_waits: set[object] = set()
_is_disabled_by_us = False
_usual_threshold = 0  # while ours is in its place


@contextmanager
def collector_paused() -> Iterator[None]:
    """With torch imported, the collections that 50,000 tensors set off cost more than the load."""
    if _pauses:  # it does not extend the first, or threads could keep the collector off for good
        yield
    else:
        with _counted_in(_pauses):
            yield


def with_collector(function: F) -> F:
    """Lifts any thread's pause while the function runs."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _pauses:
            return function(*args, **kwargs)
        with _counted_in(_waits):
            return function(*args, **kwargs)

    return cast(F, call)


@contextmanager
def _counted_in(tokens: set[object]) -> Iterator[None]:
    token = object()
    try:
        tokens.add(token)
        _switch()
        yield
    finally:
        tokens.discard(token)
        _switch()


def _switch() -> None:
    """A collector that the program has turned off stays off."""
    global _is_disabled_by_us
    with _lock:
        if _pauses and not _waits:
            _is_disabled_by_us = _is_disabled_by_us or gc.isenabled()
            gc.disable()
        elif _is_disabled_by_us:
            if _pauses:
                _raise_threshold()
            gc.enable()
            _is_disabled_by_us = False
        if not (_pauses and _waits):
            _restore_threshold()


def _raise_threshold() -> None:
    """The next collection comes after the usual number of new objects, counted from now.

    So a read during which the process makes no garbage does not pay for a walk over the plan.
    """
    global _usual_threshold
    _usual_threshold = gc.get_threshold()[0]
    if _usual_threshold:  # 0 turns collections off
        gc.callbacks.append(_at_collection)
        gc.set_threshold(gc.get_count()[0] + _usual_threshold)


def _at_collection(*_: object) -> None:
    gc.set_threshold(_usual_threshold)


def _restore_threshold() -> None:
    if _at_collection in gc.callbacks:
        gc.set_threshold(_usual_threshold)
        gc.callbacks.remove(_at_collection)


def _resume_in_child() -> None:
    """The thread that would end the pause does not exist there."""
    global _lock
    _lock = threading.RLock()
    _pauses.clear()
    _waits.clear()
    _switch()


os.register_at_fork(after_in_child=_resume_in_child)
