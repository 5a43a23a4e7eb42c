"""Rank 0 takes the store with it when it ends, so it waits for the groups that it is not in."""

from __future__ import annotations

import time
from contextlib import suppress

from lazyload.core.collector import with_collector
from lazyload.core.text import log
from lazyload.distributed.group import Member
from lazyload.distributed.heartbeat import HEARTBEAT_SECONDS, INTERVAL_SECONDS
from lazyload.distributed.store import Store, StoreLost

CALLERS, HEARTBEATS = "/other_groups", "/heartbeats"
SILENT_SECONDS, NOTICE_SECONDS = 5.0, 10.0


class OtherGroups:
    def __init__(self, member: Member, store: Store) -> None:
        self._store, self._told = store, time.monotonic()
        self._is_waiter = member.job_rank == 0 and member.group_size < member.job_size
        self._is_awaited = 0 not in member.job_ranks

    def enter(self) -> None:
        if self._is_awaited:
            self._store.add(CALLERS)

    def heartbeat(self) -> None:
        if self._is_awaited and time.monotonic() - self._told >= HEARTBEAT_SECONDS:
            self._told = time.monotonic()
            self._store.add(HEARTBEATS)

    def leave(self) -> None:
        if self._is_awaited:
            self._store.add(CALLERS, -1)

    def must_be_awaited(self) -> bool:
        with suppress(StoreLost):
            return self._is_waiter and self._store.count(CALLERS) > 0
        return False

    @with_collector
    def wait(self, max_seconds: float) -> None:
        """Only while they work. A group that waits may be waiting for this very rank."""
        started = heard = time.monotonic()
        heartbeats, noticed = 0, False
        with suppress(StoreLost):
            while time.monotonic() - started < max_seconds and self.must_be_awaited():
                latest = self._store.count(HEARTBEATS)
                if latest != heartbeats:
                    heartbeats, heard = latest, time.monotonic()
                if time.monotonic() - heard > SILENT_SECONDS:
                    return
                if not noticed and time.monotonic() - started > NOTICE_SECONDS:
                    noticed = True
                    log.warning("rank 0 is done, and waits for other groups, which use its store.")
                time.sleep(INTERVAL_SECONDS)
