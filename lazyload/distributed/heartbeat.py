"""Periodic work for a rank whose own thread is busy, such as telling the others that it lives."""

from __future__ import annotations

import threading
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

from lazyload.core.waiting import current_wait
from lazyload.distributed.store import StoreLost

INTERVAL_SECONDS, HEARTBEAT_SECONDS = 0.02, 0.2


def while_active(action: Callable[[], None], seconds: float) -> Callable[[], None]:
    """A task for another thread. It skips `action` while this thread is idle, as a hung one is."""
    thread = threading.get_ident()
    clock = time.pthread_getcpuclockid(thread)
    last: list[Any] = [time.monotonic(), time.clock_gettime(clock)]

    def check() -> None:
        now, activity = time.monotonic(), current_wait(thread) or time.clock_gettime(clock)
        if now - last[0] >= seconds and activity != last[1]:
            last[:] = now, activity
            action()

    return check


@contextmanager
def in_background(*actions: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def repeat() -> None:
        with suppress(StoreLost):  # the rank's own thread hears of it too
            while not stopped.wait(INTERVAL_SECONDS):
                for action in actions:
                    action()

    thread = threading.Thread(target=repeat, name="lazyload-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(INTERVAL_SECONDS * 10)  # it may be waiting for a store that is lost
