"""One collective call: ranks arrive, wait for each other, hear of a failure, and leave."""

from __future__ import annotations

import hashlib
import math
import time
from contextlib import closing, contextmanager, suppress
from enum import IntEnum
from typing import Callable, Iterator

from lazyload.core.collector import with_collector
from lazyload.core.text import log, name_ranks
from lazyload.distributed.generation import Generation
from lazyload.distributed.group import Member, may_be_restarted
from lazyload.distributed.heartbeat import HEARTBEAT_SECONDS, in_background, while_active
from lazyload.distributed.other_groups import OtherGroups
from lazyload.distributed.store import Store, StoreLost
from lazyload.distributed.summaries import QueueEntry
from lazyload.errors import CheckpointError, UsageError

# All in seconds.
MIN_POLL, NEXT_IN_LINE_POLL, MAX_POLL = 0.002, 0.02, 0.25
NOTICE_AFTER = 10.0
# How long a rank stays, so that the others hear of the end. Rank 0 takes the store with it, and
# under torchrun the first rank to exit with an error gets the others killed.
LINGER_AS_HOST, LINGER_AFTER_ERROR, LINGER_AFTER_INTERRUPT = 15.0, 2.0, 0.6

EVERY_RANK = "Every rank of the group must make this call"
LOAD_ALONE = "concurrency=None is for calls that only some ranks make."


class State(IntEnum):
    ABSENT = 0
    CHECKING = 1
    WAITING = 2
    READING = 3
    DONE = 4


class PeerFailed(CheckpointError):
    def __init__(self, message: str, silent_ranks: int = 0) -> None:
        super().__init__(message)
        self.silent_ranks = silent_ranks  # those that will never be heard to leave


@contextmanager
def join_rendezvous(
    member: Member | None, concurrency: int | None, timeout: float, alone: str = LOAD_ALONE
) -> Iterator[Rendezvous | None]:
    """An error inside, on any rank, is raised on all. Gives None if no rank is to be awaited.

    `alone` tells a user how to make the call without the other ranks.
    """
    if member is None or concurrency is None or member.job_size == 1:
        yield None
        return
    if member.store is None:
        raise UsageError(
            "Ranks meet in their process group's store, and an MPI group has none. Use gloo or "
            f"NCCL; {alone}"
        )
    # A store that is merely busy must not be taken for a lost one.
    with closing(Store(member.store, max(timeout, LINGER_AFTER_ERROR))) as store:
        rendezvous = Rendezvous(member, store, concurrency, timeout, alone)
        with in_background(*rendezvous.arrive()), _propagating_failures(rendezvous):
            yield rendezvous


@contextmanager
def _propagating_failures(rendezvous: Rendezvous) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        rendezvous.leave_failed(error)
        if isinstance(error, (PeerFailed, StoreLost)):
            raise CheckpointError(str(error)) from None
        if isinstance(error, CheckpointError):
            told = type(error)(_describe(rendezvous.member, error))
            raise told.with_traceback(error.__traceback__) from None
        raise
    rendezvous.leave()


class Rendezvous:
    """All that the ranks share is in the store. docs/turns.md lists its keys."""

    def __init__(
        self,
        member: Member,
        store: Store,
        concurrency: int,
        timeout: float,
        alone: str = LOAD_ALONE,
    ) -> None:
        self.member, self.store = member, store
        self.concurrency, self.timeout = concurrency, timeout
        self._state, self._hint = State.ABSENT, f"{EVERY_RANK}; {alone}"
        self._other_groups, self._progressed = OtherGroups(member, store), time.monotonic()

    def arrive(self) -> list[Callable[[], None]]:
        """Returns the tasks to repeat in the background until the rendezvous ends."""
        store, member = self.store, self.member
        group = f"/{hashlib.sha256(repr(member.job_ranks).encode()).hexdigest()[:16]}"
        tasks = [
            while_active(self._heartbeat_while_checking, min(HEARTBEAT_SECONDS, self.timeout / 4)),
            self._keep_rank_0,
        ]
        if may_be_restarted():
            generation = Generation(member, store, group)
            group += f"/{generation.agree(self._await_first_member)}"
            tasks.append(generation.announce)
        store.prefix = f"{group}/{store.add(f'{group}/calls/{member.index}')}"
        self.enter(State.CHECKING)
        self._other_groups.enter()
        return tasks

    def enter(self, state: State) -> None:
        self.store.add(f"state/{self.member.index}", state - self._state)
        self._state, self._progressed = state, time.monotonic()

    def heartbeat(self) -> None:
        """Tells the waiting ranks that the job is making progress."""
        self.store.add("heartbeats")
        self._progressed = time.monotonic()

    def check(self) -> None:
        """Raises another rank's failure."""
        if self.store.count("failed"):
            raise PeerFailed(*self.store.get("failure"))

    def fail_all(self, message: str, silent_ranks: int = 0) -> PeerFailed:
        self.store.add("failures")
        self.store.set("failure", [message, silent_ranks])
        self.store.add("failed")
        return PeerFailed(message, silent_ranks)

    def ranks_ahead(self, entry: QueueEntry) -> int:
        return entry.position + 1 - self.concurrency - self.store.count(f"host/{entry.host}")

    @with_collector
    def wait(
        self,
        distance: Callable[[], int],
        poll_per_step: float = NEXT_IN_LINE_POLL,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Until `distance` is 0. Ranks that are further from their goal poll less often."""
        started = looked = moved = time.monotonic()
        heartbeats, noticed = 0, False
        while (steps := distance()) > 0:
            now = time.monotonic()
            if now - looked >= HEARTBEAT_SECONDS:
                self.check()
                meanwhile()
                looked, latest = now, self.store.count("heartbeats")
                if latest != heartbeats:
                    heartbeats, moved = latest, now
                if not noticed and now - moved >= NOTICE_AFTER:
                    noticed = True
                    self._notice(heartbeats)
                if now - moved >= self.timeout:
                    self._give_up(now - moved - self.timeout)
            time.sleep(min(max((now - started) / 10, MIN_POLL), poll_per_step * steps, MAX_POLL))
        self.check()
        meanwhile()

    def leave(self) -> None:
        self._leave(self._linger_as_host, 0)
        self._other_groups.wait(math.inf)

    def leave_failed(self, error: BaseException) -> None:
        interrupted = not isinstance(error, Exception)
        linger = self.store.timeout = LINGER_AFTER_INTERRUPT if interrupted else LINGER_AFTER_ERROR
        with suppress(StoreLost):
            if not isinstance(error, PeerFailed) and self.store.add("failures") == 1:
                self.fail_all(_describe(self.member, error))
        silent_ranks = error.silent_ranks if isinstance(error, PeerFailed) else 0
        self._leave(linger if interrupted else max(linger, self._linger_as_host), silent_ranks)
        if not interrupted and self._other_groups.must_be_awaited():
            # A launcher may kill this rank meanwhile, since the rest of its group has ended.
            log.warning("rank 0 waits for other groups before it raises this:", exc_info=error)
            self._other_groups.wait(self._linger_as_host)

    @property
    def _linger_as_host(self) -> float:
        return min(self.timeout, LINGER_AS_HOST) if self.member.job_rank == 0 else 0.0

    def _heartbeat_while_checking(self) -> None:
        if self._state == State.CHECKING:
            self.heartbeat()

    def _keep_rank_0(self) -> None:
        """Also while this rank's own thread is blocked, as in an fsync, but not past `timeout`."""
        is_working = self._state in (State.CHECKING, State.READING)
        if is_working and time.monotonic() - self._progressed < self.timeout:
            self._other_groups.heartbeat()

    @with_collector
    def _await_first_member(self, has_come: Callable[[], bool]) -> None:
        first, started = name_ranks(self.member.job_ranks[:1]), time.monotonic()
        should_warn = self.member.index == 1  # one rank speaks for all
        while not has_come():
            waited = time.monotonic() - started
            if waited >= self.timeout:
                raise CheckpointError(
                    f"{first} did not arrive in {self.timeout:g} s (timeout), or gave up before "
                    f"this rank came. {self._hint}"
                )
            if should_warn and waited >= NOTICE_AFTER:
                should_warn = False
                log.warning("lazyload is waiting for %s. %s", first, self._hint)
            time.sleep(min(max(waited / 10, MIN_POLL), MAX_POLL))

    def _awaited(self) -> dict[State, list[int]]:
        """The ranks that the others wait for, by the state that they are stuck in."""
        store, has_queue = self.store, self.store.count("compared")
        stuck: dict[State, list[int]] = {}
        for index, job_rank in enumerate(self.member.job_ranks):
            state = State(store.count(f"state/{index}"))
            if state == State.WAITING and has_queue:
                is_due = self.ranks_ahead(QueueEntry(*store.get(f"entry/{index}")[:-1])) <= 0
                state = State.READING if is_due else state
            if state not in (State.WAITING, State.DONE) and index != self.member.index:
                stuck.setdefault(state, []).append(job_rank)
        return stuck

    def _notice(self, heartbeats: int) -> None:
        if self.store.add(f"notice/{heartbeats}") == 1:  # one rank speaks for all
            awaited = sorted(rank for ranks in self._awaited().values() for rank in ranks)
            if awaited:
                log.warning("lazyload is waiting for %s. %s", name_ranks(awaited), self._hint)

    def _give_up(self, overdue: float) -> None:
        # One rank finds out who is to blame. The others step in only if it fails to.
        if self.store.add("failures") > 1 and overdue < LINGER_AFTER_ERROR:
            return
        stuck, seconds = self._awaited(), f"{self.timeout:g} s (timeout)"
        absent = stuck.pop(State.ABSENT, [])
        stalled = sorted(rank for ranks in stuck.values() for rank in ranks)
        lines = []
        if absent:
            lines.append(f"{name_ranks(absent)} did not arrive in {seconds}. {self._hint}")
        if stalled or not absent:
            lines.append(
                f"{name_ranks(stalled) or 'A rank'} made no progress for {seconds}: it was killed "
                "(out of memory?), or its disk hangs. Look at its log, and at `dmesg` on its host."
            )
        raise self.fail_all("\n".join(lines), len(absent) + len(stalled))

    @with_collector
    def _leave(self, linger: float, silent_ranks: int) -> None:
        # Once rank 0 counts this rank as gone, the store may go at any moment.
        self._state = State.DONE  # which ends the heartbeats
        with suppress(StoreLost):
            try:
                started, left = time.monotonic(), self.store.add("left")
                expected = self.member.group_size - silent_ranks
                while left < expected and time.monotonic() - started < linger:
                    time.sleep(min(max((time.monotonic() - started) / 10, MIN_POLL), MAX_POLL))
                    left = self.store.count("left")
            finally:
                self._other_groups.leave()


def _describe(member: Member, error: BaseException) -> str:
    rank = f"rank {member.job_rank}"
    if isinstance(error, KeyboardInterrupt):
        return f"{rank} was interrupted (Ctrl-C)."
    kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
    return f"{rank}: {kind}{error}"
