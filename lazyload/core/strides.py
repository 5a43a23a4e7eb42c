"""Strides, and the boxes that tile a shape."""

from __future__ import annotations

import itertools
from math import prod
from typing import Iterator, Sequence, Tuple

from lazyload.core.manifest import Shape, Stored

Box = Tuple[slice, ...]


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def strides_of(view: Stored) -> Shape:
    return view.byte_strides or contiguous_strides(view.shape, view.dtype.itemsize)


def unless_contiguous(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    """The form that `Stored.byte_strides` takes, so that equal views compare equal."""
    if 0 in shape:
        return None
    for length, stride in zip(reversed(shape), reversed(strides)):
        if length > 1 and stride != itemsize:
            return tuple([step if n > 1 else 0 for n, step in zip(shape, strides)])
        itemsize *= length
    return None


def span_bytes(view: Stored) -> int:
    """From the view's first byte to its last."""
    if view.byte_strides is None:
        return view.nbytes
    reach = sum((length - 1) * stride for length, stride in zip(view.shape, view.byte_strides))
    return reach + view.dtype.itemsize


def restride(view: Stored, shape: Shape, byte_strides: Sequence[int], start: int) -> Stored:
    """Another view of the same record, which begins `start` bytes into this one."""
    dtype, _, _, record, offset, _, fixes = view
    kept = unless_contiguous(shape, tuple(byte_strides), dtype.itemsize)
    return Stored(dtype, shape, prod(shape) * dtype.itemsize, record, offset + start, kept, fixes)


def box_at(origin: Shape, shape: Shape) -> Box:
    return tuple(slice(start, start + length) for start, length in zip(origin, shape))


def boxes(shape: Shape, max_elements: int, order: Sequence[int] | None = None) -> Iterator[Box]:
    """Tiles a shape with bounded boxes, cutting the axes in `order`.

    In the default order the boxes are consecutive runs of a contiguous tensor.
    """
    if 0 in shape:
        return
    lengths, inner = list(shape), prod(shape)
    for axis in order or range(len(shape)):
        inner //= shape[axis]
        lengths[axis] = max(1, min(shape[axis], max_elements // inner))
        if inner <= max_elements:
            break
    cuts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, lengths)
    ]
    yield from itertools.product(*cuts)
