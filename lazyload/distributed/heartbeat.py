"""Signs of life from a rank whose own thread is busy, and the roll call after a restart.

A store can hold the keys of killed ranks, and their agents' restart counts need not agree. So a
group's first member starts a new generation of keys, and keeps raising a counter. Whoever sees that
counter move knows that the generation is a living process's.
"""

from __future__ import annotations

import threading
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator
from weakref import WeakKeyDictionary

from lazyload.distributed.group import Member
from lazyload.distributed.store import Store, StoreLost

ROLL_CALL_SECONDS = 0.02

# By the job's default group, and then by a group's name.
_generations: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()


class RollCall:
    def __init__(self, member: Member, store: Store, group: str) -> None:
        self._member, self._store, self._group = member, store, group
        self._known = _generations.setdefault(member.world, {})
        self._is_open = member.index == 0

    def generation(self, wait: Callable[[Callable[[], bool]], None]) -> int:
        """`wait` returns once its argument is true."""
        store, group = self._store, self._group
        if group not in self._known:
            is_first = self._member.index == 0
            if not is_first:
                heard = store.count(f"{group}/roll")
                wait(lambda: store.count(f"{group}/roll") != heard)
            self._known[group] = store.add(f"{group}/generation", 1 if is_first else 0)
            store.add(f"{group}/{self._known[group]}/present")
        return self._known[group]

    def call(self) -> None:
        if self._is_open:
            present = self._store.count(f"{self._group}/{self._known[self._group]}/present")
            self._is_open = present < self._member.group_size
            self._store.add(f"{self._group}/roll")


def when_working(action: Callable[[], None], seconds: float) -> Callable[[], None]:
    """For another thread to call. It acts only if this one has run since, as a hung one has not."""
    clock = time.pthread_getcpuclockid(threading.get_ident())
    last = [time.monotonic(), time.clock_gettime(clock)]

    def check() -> None:
        now, cpu_seconds = time.monotonic(), time.clock_gettime(clock)
        if now - last[0] >= seconds and cpu_seconds != last[1]:
            last[:] = now, cpu_seconds
            action()

    return check


@contextmanager
def in_background(*actions: Callable[[], None]) -> Iterator[None]:
    stopped = threading.Event()

    def repeat() -> None:
        with suppress(StoreLost):  # the rank's own thread hears of it too
            while not stopped.wait(ROLL_CALL_SECONDS):
                for action in actions:
                    action()

    thread = threading.Thread(target=repeat, name="lazyload-signs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(ROLL_CALL_SECONDS * 10)  # it may be waiting for a store that is lost
