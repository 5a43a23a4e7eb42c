"""Cutting and joining tensors that have not been read."""

from __future__ import annotations

from math import prod
from typing import Sequence

from lazyload.core.dtypes import DType
from lazyload.core.expression import (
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
    quantized,
)
from lazyload.core.manifest import Shape, Stored
from lazyload.core.pieces import Pieces, pieces_near
from lazyload.core.strides import Box, restride, strides_of, unless_contiguous


def crop(tensor: Expression, box: Box) -> Expression:
    """A box of any tensor, which reads no more than it must."""
    if len(box) != len(tensor.shape) or not all(
        0 <= cut.start <= cut.stop <= length for cut, length in zip(box, tensor.shape)
    ):
        raise ValueError(f"{box} is no box of the shape {tensor.shape}")
    shape = tuple(cut.stop - cut.start for cut in box)
    if 0 in shape:
        return join(tensor, shape, [])
    if isinstance(tensor, Stored):
        strides = strides_of(tensor)
        return restride(tensor, shape, strides, sum(c.start * s for c, s in zip(box, strides)))
    if isinstance(tensor, Quantized):
        return _crop_quantized(tensor, box, shape)
    if isinstance(tensor, Product):
        return product(
            _crop_factor(tensor.left, box), _crop_factor(tensor.right, box), tensor.scale
        )
    if isinstance(tensor, Rescaled):
        return _crop_rescaled(tensor, box, shape)
    if not isinstance(tensor, Joined):
        return map_operands(tensor, lambda operand: crop(operand, box))
    pieces = []
    for origin, own in pieces_near(tensor.pieces, [c.start for c in box], [c.stop for c in box]):
        inside = tuple(
            slice(max(cut.start - start, 0), min(cut.stop - start, length))
            for cut, start, length in zip(box, origin, own.shape)
        )
        if all(cut.start < cut.stop for cut in inside):
            moved = tuple(max(start - cut.start, 0) for cut, start in zip(box, origin))
            pieces.append(Piece(moved, crop(own, inside)))
    return join(tensor, shape, pieces)


def narrow(tensor: Expression, axis: int, start: int, stop: int) -> Expression:
    if (start, stop) == (0, tensor.shape[axis]):
        return tensor
    box = [slice(0, length) for length in tensor.shape]
    box[axis] = slice(start, stop)
    return crop(tensor, tuple(box))


def concatenate(tensors: Sequence[Expression], axis: int) -> Expression:
    def along_axis(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    if not tensors or not all(0 <= axis < len(tensor.shape) for tensor in tensors):
        raise ValueError(f"there is no axis {axis} to join along")
    if len({(tensor.dtype, along_axis(tensor.shape, 0)) for tensor in tensors}) > 1:
        raise ValueError(f"tensors that differ in dtype, or off axis {axis}, can't be joined")
    groups, length, corner = [], 0, (0,) * len(tensors[0].shape)
    for tensor in tensors:
        groups.append((along_axis(corner, length), pieces_of(tensor)))
        length += tensor.shape[axis]
    return join(tensors[0], along_axis(tensors[0].shape, length), Pieces(groups))


def reinterpret(tensor: Expression, dtype: DType) -> Expression | None:
    """The same bytes as another dtype, with the last axis scaled. None if they are computed."""
    old, new = tensor.dtype.itemsize, dtype.itemsize

    def scaled(index: Shape) -> Shape:
        return (*index[:-1], index[-1] * old // new) if index else ()

    if old != new and (not tensor.shape or tensor.shape[-1] * old % new):
        return None
    shape = scaled(tensor.shape)
    if isinstance(tensor, Joined):
        pieces = []
        for origin, own in tensor.pieces:
            part = reinterpret(own, dtype)
            if part is None:
                return None
            pieces.append(Piece(scaled(origin), part))
        return join(tensor._replace(dtype=dtype), shape, pieces)
    if not isinstance(tensor, Stored) or tensor.fixes:
        return None
    strides = strides_of(tensor)
    if old != new:
        is_run = strides[-1] == old or tensor.shape[-1] == 1
        strides = (*strides[:-1], new)
        if not is_run or any(stride % new for stride in strides):
            return None
    kept = unless_contiguous(shape, strides, new)
    return tensor._replace(dtype=dtype, shape=shape, byte_strides=kept)


def _crop_factor(factor: Expression, box: Box) -> Expression:
    cuts = (cut if length > 1 else slice(0, 1) for cut, length in zip(box, factor.shape))
    return crop(factor, (*cuts, slice(0, factor.shape[-1])))


def _crop_rescaled(tensor: Rescaled, box: Box, shape: Shape) -> Rescaled:
    source, norms = (narrow(each, 0, box[0].start, box[0].stop) for each in tensor[3:5])
    origin = (0, *(at + cut.start for at, cut in zip(tensor.origin[1:], box[1:])))
    return Rescaled(tensor.dtype, shape, prod(shape) * tensor.dtype.itemsize, source, norms, origin)


def _crop_quantized(tensor: Quantized, box: Box, shape: Shape) -> Quantized:
    """A code depends on all that shares its scale, so the source is cut between such groups."""
    source, quantizer, result = tensor.source, tensor.quantizer, tensor.result
    covering, origin = [slice(0, length) for length in source.shape], []
    for axis, (cut, at, step) in enumerate(zip(box, tensor.origin, result.cell)):
        group = quantizer.group[axis]
        first = (at + cut.start) * step // group * group
        last = -(-(at + cut.stop) * step // group) * group
        covering[axis] = slice(first, min(last, source.shape[axis]))
        origin.append(at + cut.start - first // step)
    whole = quantized(crop(source, tuple(covering)), quantizer, result)
    nbytes = prod(shape) * tensor.dtype.itemsize
    return whole._replace(shape=shape, nbytes=nbytes, origin=tuple(origin))
