"""Many requests at once, on threads that end with the call and stop on Ctrl-C."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Callable, Sequence, TypeVar

from lazyload.core.waiting import only_waiting

MAX_REQUESTS = 32
POLL_SECONDS = 0.025
T = TypeVar("T")
U = TypeVar("U")

# Calls nest: a folder's files, then each file's ranges. An inner call gets a share of the outer
# one's threads, and is cancelled with it.
_max_threads = ContextVar("max_threads", default=MAX_REQUESTS)
_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())


class _Cancelled(BaseException):
    """Unwinds the work on an item whose result is no longer wanted."""


def check_cancelled() -> None:
    """Whatever may wait long inside `parallel_map` must call this often."""
    if any(event.is_set() for event in _cancellations.get()):
        raise _Cancelled


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        check_cancelled()
        time.sleep(POLL_SECONDS)


def result_of(future: Future[T]) -> T:
    """A wait without a time-out would sleep through a Ctrl-C that went to another thread."""
    with only_waiting():
        while not future.done():
            wait([future], POLL_SECONDS)
    return future.result()


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """The results in order, or the error of the first item that has one."""
    threads, cancelled = min(_max_threads.get(), len(items)), threading.Event()

    def run(item: T) -> U:
        _max_threads.set(round(_max_threads.get() / threads))
        _cancellations.set((*_cancellations.get(), cancelled))
        check_cancelled()
        return function(item)

    if threads > 1:
        with ThreadPoolExecutor(threads - 1, "lazyload-index") as pool:
            try:
                futures = []
                with suppress(RuntimeError):  # no more threads can start, as in a tight container
                    futures = [pool.submit(copy_context().run, run, item) for item in items[1:]]
                if futures:
                    # This thread works too, since a rank's heartbeat follows its activity.
                    first = copy_context().run(run, items[0])
                    return [first, *map(result_of, futures)]
            finally:
                cancelled.set()
    return list(map(function, items))
