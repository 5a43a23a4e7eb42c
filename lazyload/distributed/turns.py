"""Ranks compare summaries, and then read in turn. docs/turns.md has the protocol."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Iterator, NamedTuple

from lazyload.core.limits import MIB
from lazyload.core.text import log, size
from lazyload.distributed.heartbeat import HEARTBEAT_SECONDS
from lazyload.distributed.rendezvous import MAX_POLL, Rendezvous, State
from lazyload.distributed.summaries import QueueEntry, Summary, compare
from lazyload.engine.progress import Progress, show_progress
from lazyload.errors import CheckpointError
from lazyload.resources.fit import Advice, check_fit

MAX_LEAD_BYTES = 64 * MIB  # over its team's mean
MAX_HOLD_SECONDS = 5.0  # for a team that does not move
WHOLE = 1 << 40  # a rank's reads, in the units that its team counts


class Turn(NamedTuple):
    progress: Progress
    is_shared: bool | None  # whether others of this host read the same files; None if not known


@contextmanager
def take_turn(
    rendezvous: Rendezvous | None, summary: Summary, advice: Advice, progress: bool | None
) -> Iterator[Turn]:
    """Enters when this rank may read, and ends when all have."""
    if rendezvous is None:
        check_fit(summary.source, {0: summary.needs}, advice)
        with show_progress("loading", summary.read_bytes, progress) as display:
            yield Turn(display, None)
        return
    member, store = rendezvous.member, rendezvous.store
    entry, total_bytes = _compare_summaries(rendezvous, summary, advice)
    label = f"loading {member.group_size} ranks" if member.group_size > 1 else "loading"
    wanted = progress if member.job_rank == 0 else False  # one display for the job
    with show_progress(label, total_bytes, wanted, long=True) as display:
        pace = _Pace(rendezvous, entry, summary.read_bytes)
        shared = JobProgress(rendezvous, display, pace)
        rendezvous.wait(lambda: rendezvous.ranks_ahead(entry), meanwhile=shared.show)
        rendezvous.enter(State.READING)
        began = time.monotonic()
        log.info("rank %d starts to read %s", member.job_rank, size(summary.read_bytes))
        yield Turn(shared, entry.team_size > 1)
        pace.advance(summary.read_bytes)
        pace.is_ahead()
        store.add(f"host/{entry.host}")
        shared.send()
        log.info("rank %d has read in %.1f s", member.job_rank, time.monotonic() - began)
        store.add("done")
        rendezvous.enter(State.DONE)
        rendezvous.wait(lambda: member.group_size - store.count("done"), meanwhile=shared.show)


def _compare_summaries(
    rendezvous: Rendezvous, summary: Summary, advice: Advice
) -> tuple[QueueEntry, int]:
    """This rank's entry, and the bytes that all will read."""
    member, store = rendezvous.member, rendezvous.store
    store.set(f"summary/{member.index}", summary.to_json())
    if store.add("summaries") == member.group_size:  # the last to be ready compares for all
        summaries = [Summary.from_json(store.get(f"summary/{n}")) for n in range(member.group_size)]
        try:
            entries = compare(summaries, member.job_ranks, advice)
        except CheckpointError as error:
            raise rendezvous.fail_all(str(error)) from None
        total_bytes = sum(each.read_bytes for each in summaries)
        for index, entry in enumerate(entries):
            store.set(f"entry/{index}", [*entry, total_bytes])
        store.add("compared")
    rendezvous.enter(State.WAITING)
    rendezvous.wait(lambda: 1 - store.count("compared"), MAX_POLL)
    *fields, total_bytes = store.get(f"entry/{member.index}")
    return QueueEntry(*fields), total_bytes


class _Pace(Progress):
    """Keeps a rank near its team, so that what it fetches is still cached when the others come."""

    def __init__(self, rendezvous: Rendezvous, entry: QueueEntry, total_bytes: int) -> None:
        self._store, self._key = rendezvous.store, f"team/{entry.host}/{entry.position}"
        self._size, self._total_bytes = entry.team_size, max(total_bytes, 1)
        self._done_bytes = self._sent = self._team_sum = 0
        self._moved = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done_bytes = min(self._done_bytes + nbytes, self._total_bytes)

    def is_ahead(self) -> bool:
        if self._size == 1:
            return False
        own = self._done_bytes * WHOLE // self._total_bytes
        team_sum, self._sent = self._store.add(self._key, own - self._sent), own
        if team_sum != self._team_sum:
            self._team_sum, self._moved = team_sum, time.monotonic()
        lead_bytes = (own - team_sum / self._size) / WHOLE * self._total_bytes
        return lead_bytes > MAX_LEAD_BYTES and time.monotonic() - self._moved < MAX_HOLD_SECONDS


class JobProgress(Progress):
    """Sends this rank's progress to the store, and shows the whole group's."""

    def __init__(
        self, rendezvous: Rendezvous, display: Progress, pace: Progress | None = None
    ) -> None:
        self._rendezvous, self._display, self._pace = rendezvous, display, pace or Progress()
        self._unsent_bytes = self._shown_bytes = 0
        self._sent = self._looked = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._unsent_bytes += nbytes
        self._pace.advance(nbytes)
        if time.monotonic() - self._sent >= min(HEARTBEAT_SECONDS, self._rendezvous.timeout / 4):
            self.send()
        self.idle()

    def idle(self) -> None:
        if time.monotonic() - self._looked >= HEARTBEAT_SECONDS:
            self._looked = time.monotonic()
            self._rendezvous.check()
            self.show()

    def is_ahead(self) -> bool:
        return self._pace.is_ahead()

    def send(self) -> None:
        self._rendezvous.heartbeat()
        self._rendezvous.store.add("bytes", self._unsent_bytes)
        self._unsent_bytes, self._sent = 0, time.monotonic()

    def show(self) -> None:
        if self._rendezvous.member.job_rank == 0:
            done_bytes = self._rendezvous.store.count("bytes")
            self._display.advance(done_bytes - self._shown_bytes)
            self._shown_bytes = done_bytes
