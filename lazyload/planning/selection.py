"""Which of the stored names a caller wants, and what it calls them. Pure."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Collection, Iterable

from lazyload.core.text import name_tensors
from lazyload.errors import CheckpointError, UsageError
from lazyload.rules import RuleIndex


@dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    rename: tuple[tuple[re.Pattern[str], str], ...] = ()

    def __bool__(self) -> bool:
        return self.include is not None or bool(self.exclude or self.rename)

    def check(self, source: str, names: Collection[str]) -> None:
        for pattern in self.include or ():
            if pattern not in names and not any(map(RuleIndex({pattern: True}).first_match, names)):
                raise CheckpointError(
                    f"{source}: include={pattern!r} matches none of its tensors, which are "
                    f"{name_tensors(names)}. A pattern must match the whole stored name."
                )

    def choose(self, source: str, names: Iterable[str]) -> dict[str, str]:
        """The stored names that are wanted, by their new ones."""
        included = RuleIndex(dict.fromkeys(("*",) if self.include is None else self.include, True))
        excluded = RuleIndex(dict.fromkeys(self.exclude, True))
        chosen: dict[str, str] = {}
        for name in names:
            if included.first_match(name) and not excluded.first_match(name):
                new = self.renamed(name)
                if chosen.setdefault(new, name) != name:
                    raise CheckpointError(
                        f"{source}: rename calls both {chosen[new]!r} and {name!r} {new!r}."
                    )
        return chosen

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.rename:
            try:
                name = pattern.sub(replacement, name)
            except (re.error, IndexError) as error:
                raise UsageError(
                    f"rename: {replacement!r} is no valid replacement: {error}."
                ) from None
        return name
