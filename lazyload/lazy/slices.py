"""Gives slices buffers of their own, so that keeping a slice does not read the whole tensor."""

from __future__ import annotations

from math import prod
from typing import NamedTuple, Sequence

from lazyload.core.views import Geometry
from lazyload.lazy import operations
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.wrapper import Wrapper, live_tensors
from lazyload.runtime.memory import may_overlap


class _Footprint(NamedTuple):
    """In bytes of the buffer."""

    start: int
    stop: int
    nbytes: int


def separate_slices(buffer: Buffer, wanted: Sequence[Wrapper]) -> None:
    """Tensors that overlap move together, except for the whole one that a slice was cut from.

    Nothing moves if that would save no memory.
    """
    ids = set(map(id, wanted))
    left_behind = {_footprint(lazy._lineage.root) for lazy in wanted}
    left_behind -= {_footprint(lazy._view) for lazy in wanted}
    others = [
        lazy
        for lazy in live_tensors(buffer)
        if id(lazy) not in ids and (lazy._is_param or _footprint(lazy._view) not in left_behind)
    ]
    groups = [g for g in _overlapping([*wanted, *others]) if not ids.isdisjoint(map(id, g))]
    moves: list[tuple[Wrapper, View]] = []
    for group in groups:
        views = _copied([lazy._view for lazy in group])
        if views is None:
            return
        moves += zip(group, views)
    if sum(map(_nbytes, {view.buffer for _, view in moves})) >= _nbytes(buffer):
        return
    for lazy, view in moves:
        lazy._view = view
        if ref := buffer.tensors.pop(id(lazy), None):
            view.buffer.tensors[id(lazy)] = ref


def _nbytes(buffer: Buffer) -> int:
    return buffer.count * buffer.dtype.itemsize


def _footprint(view: View) -> _Footprint:
    (shape, strides, offset), itemsize = view.geometry, view.buffer.dtype.itemsize
    reach = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))
    return _Footprint(offset * itemsize, (offset + reach) * itemsize, prod(shape) * itemsize)


def _overlapping(lazies: Sequence[Wrapper]) -> list[list[Wrapper]]:
    groups: list[list[Wrapper]] = []
    end = 0
    for lazy in sorted(lazies, key=lambda lazy: _footprint(lazy._view)):
        start, stop, _ = _footprint(lazy._view)
        if start >= end:
            groups.append([])
        groups[-1].append(lazy)
        end = max(end, stop)
    return groups


def _copied(views: Sequence[View]) -> list[View] | None:
    """The same views, on a new buffer that holds just what they need."""
    first, buffer = views[0], views[0].buffer
    if any(view.buffer.dtype is not buffer.dtype for view in views):
        return None
    if len({view.geometry for view in views}) == 1 and not may_overlap(*first.geometry[:2]):
        dense = operations.copy(first, operations.like(first, buffer.dtype), buffer.device)
        return [dense] * len(views) if dense else None
    start = first.geometry.offset
    count = max(_footprint(view).stop for view in views) // buffer.dtype.itemsize - start
    span = View(buffer, Geometry((count,), (1,), start))
    run = operations.copy(span, operations.like(span, buffer.dtype), buffer.device)
    if run is None:
        return None
    return [View(run.buffer, g._replace(offset=g.offset - start)) for _, g in views]
