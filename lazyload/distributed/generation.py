"""Tells this attempt's keys from those of ranks that torchrun has killed and restarted.

The agents' restart counts need not agree. So a group's first member starts a new generation of
keys, and keeps raising a counter. A rank that sees the counter rise knows that the generation
belongs to a living process.
"""

from __future__ import annotations

from typing import Callable
from weakref import WeakKeyDictionary

from lazyload.distributed.group import Member
from lazyload.distributed.store import Store

# By the job's default group, and then by a group's name.
_generations: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()


class Generation:
    def __init__(self, member: Member, store: Store, group: str) -> None:
        self._member, self._store, self._group = member, store, group
        self._known = _generations.setdefault(member.world, {})
        self._is_announcing = member.index == 0

    def agree(self, wait: Callable[[Callable[[], bool]], None]) -> int:
        """The generation's number. `wait` returns once its argument is true."""
        store, group = self._store, self._group
        if group not in self._known:
            is_first = self._member.index == 0
            if not is_first:
                heard = store.count(f"{group}/alive")
                wait(lambda: store.count(f"{group}/alive") != heard)
            self._known[group] = store.add(f"{group}/generation", 1 if is_first else 0)
            store.add(f"{group}/{self._known[group]}/present")
        return self._known[group]

    def announce(self) -> None:
        """The first member calls this periodically, until all the others are present."""
        if self._is_announcing:
            present = self._store.count(f"{self._group}/{self._known[self._group]}/present")
            self._is_announcing = present < self._member.group_size
            self._store.add(f"{self._group}/alive")
