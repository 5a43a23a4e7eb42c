"""How a tensor is divided among tensor-parallel ranks."""

from __future__ import annotations

from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, Callable, Generic, Mapping, TypeVar, Union

from lazyload.errors import UsageError


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


@dataclass(frozen=True)
class Split:
    """Each rank holds an equal slice along `axis`.

    `parts` is the size ratio of fused pieces that are each split: (1, 1) for a GLU, where a rank
    holds its slice of the first branch and then its slice of the second.
    """

    axis: int
    parts: tuple[int, ...] = (1,)

    def __post_init__(self) -> None:
        if type(self.axis) is not int:
            raise UsageError(f"Split's axis must be an integer, not {self.axis!r}.")
        parts = self.parts
        if not (isinstance(parts, (tuple, list)) and parts and all(map(_is_count, parts))):
            raise UsageError(f"Split's parts must be positive integers, not {parts!r}.")
        object.__setattr__(self, "parts", tuple(parts))


@dataclass(frozen=True)
class HeadSplit(Split):
    """A split that may not pass through any of the whole tensor's `heads`.

    With `repeats`, ranks beyond the number of heads hold copies of their neighbours' head.
    """

    heads: int = 1
    repeats: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_count(self.heads):
            raise UsageError(f"The number of heads must be a positive integer, not {self.heads!r}.")


@dataclass(frozen=True)
class Replicate:
    """Every rank holds the whole tensor."""


@dataclass(frozen=True)
class Sum:
    """The whole tensor is the sum of what the ranks hold."""


@dataclass(frozen=True)
class Mean:
    """Replicas that may have drifted apart."""


@dataclass(frozen=True)
class Unsettled:
    """The checkpoint's metadata does not tell."""

    reason: str


Rule = Union[Split, Replicate, Sum, Mean, Unsettled]
# A function is given the tensor's name, for what differs from layer to layer.
RuleTable = Mapping[str, Union[Rule, Callable[[str], Union[Rule, None]]]]
T = TypeVar("T")

_KINDS: dict[str, type[Rule]] = {
    "split": Split,
    "split_heads": HeadSplit,
    "replicate": Replicate,
    "sum": Sum,
    "mean": Mean,
    "unsettled": Unsettled,
}


class RuleIndex(Generic[T]):
    """Glob patterns, of which the first to match a name wins. Exact names cost one lookup."""

    def __init__(self, table: Mapping[str, T]) -> None:
        self._values = list(table.values())
        self._exact = {pattern: n for n, pattern in enumerate(table) if not _is_glob(pattern)}
        self._globs = [(n, pattern) for n, pattern in enumerate(table) if _is_glob(pattern)]

    def first_match(self, name: str) -> T | None:
        exact = self._exact.get(name, len(self._values))
        for position, pattern in self._globs:
            if position > exact:
                break
            if fnmatchcase(name, pattern):
                return self._values[position]
        return self._values[exact] if name in self._exact else None


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def rule_to_json(rule: Rule) -> dict[str, Any]:
    kind = next(kind for kind, cls in _KINDS.items() if type(rule) is cls)
    return {"kind": kind, **{field.name: getattr(rule, field.name) for field in fields(rule)}}


def rule_from_json(value: Any) -> Rule:
    try:
        arguments = dict(value)
        return _KINDS[arguments.pop("kind")](**arguments)
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{value!r:.200} is not a rule.") from None
