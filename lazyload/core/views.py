"""Which stored bytes a strided view of a tensor stands for.

torch describes any view as a shape, strides and an offset over a contiguous buffer. Here the buffer
is an expression, and so is the view.
"""

from __future__ import annotations

from math import prod
from typing import Iterator, NamedTuple, Sequence, Tuple

from lazyload.core.expression import (
    Cast,
    Expression,
    Joined,
    Piece,
    Product,
    Quantized,
    Rescaled,
    join,
    map_operands,
    pieces_of,
    product,
)
from lazyload.core.manifest import Shape, Stored
from lazyload.core.pieces import pieces_near
from lazyload.core.slicing import crop, narrow
from lazyload.core.strides import (
    box_at,
    contiguous_strides,
    restride,
    strides_of,
    unless_contiguous,
)

MAX_CUTS = 4096  # for one piece
MAX_RUNS = 32_768  # into which merging two axes may cut a tensor
_Box = Sequence[Tuple[int, int]]


class Geometry(NamedTuple):
    """In elements."""

    shape: Shape
    strides: Shape
    offset: int


class IrregularView(Exception):
    """A view's elements can't be described as a few boxes of stored tensors."""


def select(tensor: Expression, geometry: Geometry) -> Expression:
    """The view's elements in their order. The result's shape may split the view's axes."""
    shape, strides, offset = geometry
    if 0 in shape:
        return join(tensor, shape, [])
    if type(tensor) is Stored and tensor.byte_strides is None:
        itemsize = tensor.dtype.itemsize
        return restride(tensor, shape, [stride * itemsize for stride in strides], offset * itemsize)
    if shape == tensor.shape and not offset and not unless_contiguous(shape, strides, 1):
        return tensor
    if type(tensor) is Cast:
        return map_operands(tensor, lambda source: select(source, geometry))
    try:
        return _select_boxes(tensor, geometry)
    except IrregularView:  # such as some rows of a tensor whose rows were permuted
        steps = contiguous_strides(tensor.shape, 1)
        kept = sorted({1, prod(tensor.shape), *set(steps).intersection(strides)}, reverse=True)
        coarse = tuple(outer // inner for outer, inner in zip(kept, kept[1:]))
        if coarse == tensor.shape:
            raise
        return _select_boxes(merge_axes(tensor, coarse, MAX_CUTS), geometry)


def merge_axes(tensor: Expression, shape: Shape, max_runs: int = MAX_RUNS) -> Expression:
    """The same elements in a shape whose axes the tensor's split, as those of `select` do."""
    for axis, length in enumerate(shape):
        while tensor.shape[axis] != length:
            tensor = _merge(tensor, axis, max_runs)
    while len(tensor.shape) > len(shape):  # axes of one element
        tensor = _merge(tensor, len(shape) - 1, max_runs)
    return tensor


def _merge(tensor: Expression, axis: int, max_runs: int) -> Expression:
    """Joins an axis with the next. Where no strides can say that, each run is a piece."""
    if isinstance(tensor, (Product, Rescaled, Quantized)) or axis < 0:
        raise IrregularView
    if not isinstance(tensor, (Stored, Joined)):
        return map_operands(tensor, lambda operand: _merge(operand, axis, max_runs))
    outer, inner = tensor.shape[axis : axis + 2]

    def merged(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 2 :])

    shape = merged(tensor.shape, outer * inner)
    if isinstance(tensor, Stored):
        strides = strides_of(tensor)
        if 1 in (outer, inner) or strides[axis] == inner * strides[axis + 1]:
            return restride(tensor, shape, merged(strides, strides[axis + (inner > 1)]), 0)
    pieces: list[Piece] = []
    for origin, own in pieces_of(tensor):
        rows, length = own.shape[axis : axis + 2]
        runs = [own]
        if own is tensor or (rows > 1 and length < inner):
            if len(pieces) + rows > max_runs:
                raise IrregularView
            runs = [narrow(own, axis, row, row + 1) for row in range(rows)]
        for row, run in enumerate(runs, origin[axis]):
            corner = merged(origin, row * inner + origin[axis + 1])
            for at, part in pieces_of(_merge(run, axis, max_runs)):
                pieces.append(Piece(tuple(map(int.__add__, corner, at)), part))
    return join(tensor, shape, pieces)


def _select_boxes(tensor: Expression, geometry: Geometry) -> Expression:
    shape, strides, offset = geometry
    steps = contiguous_strides(tensor.shape, 1)
    axes = [part for axis in zip(shape, strides) for part in _split(*axis, tensor.shape, steps)]
    first = _digits(offset, steps)
    moves = [_digits(stride if length > 1 else 0, steps) for length, stride in axes]
    whole = [(0, length) for length, _ in axes]
    if any(_range(whole, first, moves, k)[1] >= n for k, n in enumerate(tensor.shape)):
        raise IrregularView
    return _reindex(tensor, tuple(length for length, _ in axes), first, moves)


def _reindex(
    tensor: Expression, shape: Shape, first: list[int], moves: list[list[int]]
) -> Expression:
    """The view starts at the index `first`. A step along its axis n adds `moves[n]` to that."""
    if isinstance(tensor, Stored):
        strides = strides_of(tensor)
        start, *steps = (sum(map(int.__mul__, index, strides)) for index in (first, *moves))
        return restride(tensor, shape, steps, start)
    if isinstance(tensor, Product):
        left, right = (_reindex_factor(each, shape, first, moves) for each in tensor[3:5])
        if tuple(map(max, left.shape[:-1], right.shape)) != shape:  # the view repeats elements
            raise IrregularView
        return product(left, right, tensor.scale)
    if isinstance(tensor, (Rescaled, Quantized)):
        axes = range(len(tensor.shape))
        straight = [[int(k == n) for k in axes] for n in axes]
        if len(shape) != len(axes) or any(
            n > 1 and a != b for n, a, b in zip(shape, moves, straight)
        ):
            raise IrregularView
        return crop(tensor, box_at(tuple(first), shape))
    if not isinstance(tensor, Joined):
        return map_operands(tensor, lambda operand: _reindex(operand, shape, first, moves))
    whole, pieces = [(0, length) for length in shape], []
    ranges = [_range(whole, first, moves, axis) for axis in range(len(first))]
    for piece in pieces_near(tensor.pieces, first, [high + 1 for _, high in ranges]):
        for count, box in enumerate(_inside(whole, first, moves, piece)):
            if count > MAX_CUTS:
                raise IrregularView
            corner = [_range(box, first, moves, k)[0] - at for k, at in enumerate(piece.origin)]
            part = _reindex(piece.tensor, tuple(b - a for a, b in box), corner, moves)
            pieces.append(Piece(tuple(a for a, _ in box), part))
    return join(tensor, shape, pieces)


def _reindex_factor(
    factor: Expression, shape: Shape, first: list[int], moves: list[list[int]]
) -> Expression:
    """It stays in place along its axes of one element, and keeps its last axis whole."""
    start, *steps = (
        [*(at if length > 1 else 0 for at, length in zip(index, factor.shape)), 0]
        for index in (first, *moves)
    )
    lengths = (*(n if any(step) else 1 for n, step in zip(shape, steps)), factor.shape[-1])
    return _reindex(factor, lengths, start, [*steps, [*[0] * len(first), 1]])


def _split(length: int, stride: int, shape: Shape, steps: Shape) -> list[tuple[int, int]]:
    """An axis that merges several of the tensor's, as those."""
    for size, step in zip(shape, steps):
        if stride == step and length > size > 1 and length % size == 0:
            return [*_split(length // size, stride * size, shape, steps), (size, stride)]
    return [(length, stride)]


def _digits(position: int, steps: Shape) -> list[int]:
    digits = []
    for step in steps:
        digit, position = divmod(position, step)
        digits.append(digit)
    return digits


def _range(box: _Box, first: list[int], moves: list[list[int]], axis: int) -> tuple[int, int]:
    """The least and the greatest index, along one of the tensor's axes, that a box touches."""
    low = high = first[axis]
    for (start, stop), move in zip(box, moves):
        low, high = low + start * move[axis], high + (stop - 1) * move[axis]
    return low, high


def _inside(box: _Box, first: list[int], moves: list[list[int]], piece: Piece) -> Iterator[_Box]:
    """Cuts a box of the view down to those that lie in a piece."""
    crossed = None
    for axis, (begin, length) in enumerate(zip(piece.origin, piece.tensor.shape)):
        low, high = _range(box, first, moves, axis)
        if high < begin or low >= begin + length:
            return
        if crossed is None and not begin <= low <= high < begin + length:
            crossed = axis, begin - low, begin + length - low, high - low
    if crossed is None:
        yield box
        return
    axis, begin, end, reach = crossed
    step, cut = max((move[axis], n) for n, move in enumerate(moves) if box[n][1] - box[n][0] > 1)
    start, count = box[cut][0], box[cut][1] - box[cut][0]
    inner = reach - (count - 1) * step  # what one index of that axis spans
    edges = {
        -((inner - begin) // step),
        -(-begin // step),
        -((inner - end) // step),
        -(-end // step),
    }
    points = sorted({0, count, *(min(max(edge, 0), count) for edge in edges)})
    for a, b in (
        zip(points, points[1:]) if len(points) > 2 else ((0, count // 2), (count // 2, count))
    ):
        yield from _inside(
            [*box[:cut], (start + a, start + b), *box[cut + 1 :]], first, moves, piece
        )
