"""A tensor as the engine's strided copies of bytes. Pure."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Tuple

from lazyload.core.expression import Cast, Expression, Flat, Joined, stored_pieces
from lazyload.core.manifest import Shape, Stored
from lazyload.core.strides import contiguous_strides, strides_of

Axis = Tuple[int, int, int]  # a count, and the strides of the source and the destination


class Copy(NamedTuple):
    view: Stored
    offset_bytes: int  # in the destination
    run_bytes: int  # in the source
    axes: list[Axis]  # outermost first


def copies_of(tensor: Expression, to_strides: Shape | None = None) -> Iterator[Copy]:
    """For a tensor that is only joined and cast. The destination is contiguous by default."""
    to_itemsize, pieces = tensor.dtype.itemsize, stored_pieces(tensor)
    source = tensor.source if type(tensor) is Cast else tensor
    if type(source) is Joined and type(source.pieces) is Flat and not to_strides:
        pieces, to_strides = source.pieces.runs(), (to_itemsize,)
    to_strides = to_strides or contiguous_strides(tensor.shape, to_itemsize)
    for origin, view in pieces:
        itemsize, width = view.dtype.itemsize, 1
        axes: list[Axis] = []
        for count, step, to in sorted(zip(view.shape, strides_of(view), to_strides), key=_inner):
            if count == 1:
                continue
            if not axes and (step, to) == (width * itemsize, width * to_itemsize):
                width *= count
            elif axes and (step, to) == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
                axes[0] = (count * axes[0][0], axes[0][1], axes[0][2])
            else:
                axes.insert(0, (count, step, to))
        yield Copy(view, sum(map(int.__mul__, origin, to_strides)), width * itemsize, axes)


def rows_of(shape: Shape, byte_strides: Shape, itemsize: int) -> tuple[int, list[tuple[int, int]]]:
    """A box's longest runs, in bytes, and the counts and strides of the axes around them."""
    run, axes = itemsize, [(n, stride) for n, stride in zip(shape, byte_strides) if n != 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    while len(axes) > 1 and axes[-2][1] == axes[-1][0] * axes[-1][1]:
        axes[-2:] = [(axes[-2][0] * axes[-1][0], axes[-1][1])]
    return run, axes


def _inner(axis: Axis) -> int:
    return axis[1]
