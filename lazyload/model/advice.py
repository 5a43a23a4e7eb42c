"""What to tell a caller whose names don't match. It never suggests what would lose weights."""

from __future__ import annotations

import re
from contextlib import suppress
from math import prod
from typing import Callable, Mapping, NamedTuple

from torch.nn.parameter import is_lazy

from lazyload.core.text import counted, name_tensors
from lazyload.errors import CheckpointError
from lazyload.frameworks.base import Origin
from lazyload.model.names import Names, Translation
from lazyload.model.report import LoadReport, tolerate
from lazyload.model.tensors import ModelTensor
from lazyload.planning.specs import TensorSpecs

SAMPLES, MAX_CANDIDATES, MAX_TRIALS = 8, 32, 3
STRICT = "strict=False"


class Gap(NamedTuple):
    """How a model and a checkpoint differ. The names have their numbers of elements."""

    missing: dict[str, int]
    unexpected: dict[str, int]
    filled: set[str]
    misfits: int
    is_adapter: bool


def advise(
    names: Names, named: Mapping[str, ModelTensor], specs: TensorSpecs, origin: Origin
) -> str:
    """`specs` has the stored names, after the caller's own `rename`."""

    def gap_with(pattern: str, new: str) -> Gap:
        changed = {re.sub(pattern, new.replace("\\", "\\\\"), n): spec for n, spec in specs.items()}
        if len(changed) < len(specs):
            raise CheckpointError("Two tensors would have one name.")
        return _gap(named, names.translate(named, changed, origin))

    gap = gap_with("^", "")
    for pattern, new in _renames([*map(names.plain, gap.missing)], [*gap.unexpected]):
        with suppress(CheckpointError):
            after = gap_with(pattern, new)
            if after.filled > gap.filled and not (after.misfits or _at_risk(after, names.plain)):
                count = counted(len(after.filled - gap.filled), "more name")
                is_all = not (after.missing or after.unexpected)
                rest = "" if is_all else f" Then {STRICT} passes over the rest."
                return f"Pass rename={ {pattern: new}!r}, with which {count} would match.{rest}"
    if gap.is_adapter and gap.unexpected:
        return "Build the model from PeftConfig.from_pretrained of that folder."
    if not gap.filled:
        return "Check that this is the model's checkpoint, or match the names with key or rename."
    if at_risk := _at_risk(gap, names.plain):
        return (
            f"These may be the model's weights, under other names or in another form: "
            f"{name_tensors(at_risk)}. Match them with rename, or build the model as it was saved. "
            "If they are not, leave them out with exclude."
        )
    return f"Pass {STRICT} to load the tensors that both have."


def _gap(named: Mapping[str, ModelTensor], translation: Translation) -> Gap:
    specs = translation.specs
    matched = {entry for name, entry in named.items() if name in specs}
    shapes = {n: None if is_lazy(e.tensor) else e.tensor.shape for n, e in named.items()}
    missing, unexpected = tolerate(
        LoadReport(
            [n for n, e in named.items() if e not in matched and n not in translation.excused],
            [name for name in specs if name not in named],
        )
    )
    common = named.keys() & specs.keys()
    filled = {name for name in common if shapes[name] in (None, specs[name].shape)}
    return Gap(
        {name: prod(shapes[name] or ()) for name in missing},
        {name: prod(specs[name].shape) for name in unexpected},
        filled,
        len(common - filled - translation.growing),
        bool(translation.of_adapter),
    )


def _at_risk(gap: Gap, plain: Callable[[str], str]) -> list[str]:
    """The unexpected tensors that may belong to the model.

    Those lie in a layer that lacks a tensor, have a size that could make one, or extend the name
    of one that is loaded, as its scales do.
    """
    if gap.is_adapter:  # all of it was trained
        return list(gap.unexpected)
    filled = set(map(plain, gap.filled))
    layers = {prefix for name in filled for prefix in _prefixes(name)}
    lacking = {p for name in gap.missing for p in _prefixes(plain(name)) if p in layers}
    sizes = set(gap.missing.values()) - {0}
    lacked, spare = sum(gap.missing.values()), sum(gap.unexpected.values())
    fitting = {
        size
        for size in set(gap.unexpected.values()) - {0}
        for wanted in sizes
        if wanted / 2 <= size <= wanted * 2
        or (wanted % size == 0 and wanted <= 2 * spare)  # they may be joined
        or (size % wanted == 0 and size <= 2 * lacked)  # it may be split
    }
    return [
        name
        for name, size in gap.unexpected.items()
        if size in fitting
        or max(layers.intersection(_prefixes(name)), key=len, default="") in lacking
        or any(name[: mark.start()] in filled for mark in re.finditer(r"[._]", name))
    ]


def _prefixes(name: str) -> list[str]:
    return [name[: dot.end()] for dot in re.finditer(r"\.", name)]


def _renames(missing: list[str], unexpected: list[str]) -> list[tuple[str, str]]:
    """The changes of a prefix that match the most names."""
    candidates: set[tuple[str, str]] = set()
    for old in [*unexpected[:: len(unexpected) // SAMPLES + 1], *sorted(unexpected, key=len)[:2]]:
        for new in missing:
            if new.endswith(f".{old}"):
                candidates.add(("", new[: -len(old)]))
            elif old.endswith(f".{new}"):
                candidates.add((old[: -len(new)], ""))
        tail = f".{old.partition('.')[2]}"
        alike = [new for new in missing if new.endswith(tail) and "." in tail[1:]]
        candidates.update((old[: 1 - len(tail)], new[: 1 - len(tail)]) for new in alike[:1])
    shortest = sorted(candidates, key=lambda pair: (len(pair[0] + pair[1]), pair))
    counts = {
        (old, new): len({new + n[len(old) :] for n in unexpected if n.startswith(old)} & {*missing})
        for old, new in shortest[:MAX_CANDIDATES]
    }
    best = sorted(counts, key=lambda pair: -counts[pair])[:MAX_TRIALS]
    return [(f"^{re.escape(old)}", new) for old, new in best]
