"""Many requests at once, on threads that end with the call and stop on Ctrl-C."""

from __future__ import annotations

import threading
import time
from typing import Callable, Sequence, TypeVar

MAX_REQUESTS = 32
POLL_SECONDS = 0.025
T = TypeVar("T")
U = TypeVar("U")

# Calls nest, a folder's files around a file's ranges, so the whole process shares its helpers.
_helpers = threading.Semaphore(MAX_REQUESTS - 1)
_thread = threading.local()


class _Stopped(BaseException):
    """Unwinds the work on an item whose result is no longer wanted."""


def check_stopped() -> None:
    """For whatever may wait long inside `together`."""
    if any(is_stopped() for is_stopped in getattr(_thread, "stops", ())):
        raise _Stopped


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        check_stopped()
        time.sleep(POLL_SECONDS)


def together(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """The results in order, or the error of the first item that has one."""
    results: dict[int, U] = {}
    errors: dict[int, BaseException] = {}
    pending, stop = iter(range(len(items))), threading.Event()
    outer_stops = getattr(_thread, "stops", ())
    threads: list[threading.Thread] = []

    def do_next(caught: type[BaseException]) -> bool:
        index = None if errors or stop.is_set() else next(pending, None)
        if index is None:
            return False
        _thread.stops = *outer_stops, stop.is_set, lambda: min(errors, default=index) < index
        try:
            results[index] = function(items[index])
        except (caught, _Stopped) as error:
            errors[index] = error
        finally:
            _thread.stops = outer_stops
        return True

    def help_out() -> None:
        try:
            while do_next(BaseException):
                pass
        finally:
            _helpers.release()

    def recruit() -> None:
        while len(threads) + len(results) + 1 < len(items) and _helpers.acquire(blocking=False):
            threads.append(threading.Thread(target=help_out, name="lazyload-index"))
            try:
                threads[-1].start()
            except RuntimeError:  # a container's limit on threads only slows the call
                _helpers.release()
                return

    try:
        recruit()
        while do_next(Exception):
            recruit()
        _join(threads)
    finally:
        stop.set()
        _join(threads)
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.ident is not None:
            thread.join()
