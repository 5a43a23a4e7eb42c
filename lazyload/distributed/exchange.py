"""Small values that the members of a group put together, through the store."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator

from lazyload.distributed.rendezvous import MAX_POLL, Rendezvous, State
from lazyload.distributed.turns import JobProgress
from lazyload.engine.progress import Progress, show_progress


class Exchange:
    """Without a rendezvous, this process is the whole group."""

    def __init__(self, rendezvous: Rendezvous | None) -> None:
        self._rendezvous, self._rounds = rendezvous, 0
        self._show: Callable[[], None] = lambda: None
        self.index = rendezvous.member.index if rendezvous else 0
        self.job_ranks = rendezvous.member.job_ranks if rendezvous else (0,)
        self.size = len(self.job_ranks)

    def decide(self, value: Any, decide: Callable[[Iterator[Any]], Any] = lambda _: None) -> Any:
        """Once all have come, the first member decides from their values, and all get its answer.

        Both go through JSON. The values are fetched one by one, so that only one is in memory.
        """
        rendezvous = self._rendezvous
        if rendezvous is None:
            return decide(iter([value]))
        self._rounds += 1
        store, key = rendezvous.store, f"round/{self._rounds}"
        store.set(f"{key}/{self.index}", value)
        store.add(f"{key}/sent")
        rendezvous.heartbeat()
        rendezvous.enter(State.WAITING)
        if self.index == 0:
            rendezvous.wait(lambda: self.size - store.count(f"{key}/sent"), meanwhile=self._show)
            rendezvous.enter(State.CHECKING)
            store.set(f"{key}/answer", decide(map(self._take, range(self.size))))
            store.add(f"{key}/answered")
        else:
            rendezvous.wait(lambda: 1 - store.count(f"{key}/answered"), MAX_POLL / 5, self._show)
            rendezvous.enter(State.CHECKING)
        return store.get(f"{key}/answer")

    @contextmanager
    def working(self, label: str, total_bytes: int, wanted: bool | None) -> Iterator[Progress]:
        """Inside, a member counts as alive only while it moves bytes. One display shows all."""
        rendezvous = self._rendezvous
        is_shown = rendezvous is None or rendezvous.member.job_rank == 0
        with show_progress(label, total_bytes, wanted if is_shown else False, long=True) as display:
            if rendezvous is None:
                yield display
                return
            progress = JobProgress(rendezvous, display)
            self._show = progress.show
            rendezvous.enter(State.READING)
            yield progress
            progress.send()
            self.decide(None)
            self._show = lambda: None

    def _take(self, index: int) -> Any:
        """The store lives as long as the job, which may save thousands of times."""
        assert self._rendezvous
        store, key = self._rendezvous.store, f"round/{self._rounds}/{index}"
        value = store.get(key)
        store.set(key, None)
        return value
