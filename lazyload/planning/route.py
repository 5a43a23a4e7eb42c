"""The one choice between the engine alone, and staging in blocks."""

from __future__ import annotations

from math import prod
from typing import Iterator, Sequence

from lazyload.core.dtypes import DTYPES, DType
from lazyload.core.expression import (
    Arithmetic,
    Cast,
    Expression,
    Joined,
    Product,
    Quantized,
    Rescaled,
    is_stored,
    operands_of,
)
from lazyload.core.limits import KIB, MIB
from lazyload.core.manifest import Inflated, Shape, Stored
from lazyload.core.strides import Box, boxes, contiguous_strides, strides_of, unless_contiguous
from lazyload.planning.copies import Copy, copies_of, rows_of
from lazyload.planning.requests import HOST, Medium, Place, Request

# Shorter writes cost more than gathering a block on the host first.
MIN_WRITE_BYTES = {Medium.GPU: 64, Medium.FILE: 64 * KIB}
CHUNK_BYTES = 1 * MIB  # the engine's smallest, with the default buffer
# A transposition on the host takes two calls of a GPU's driver for each 32 KiB.
MAX_TURNED_ON_HOST_BYTES = 128 * KIB
MIN_STORED_RUN = 64  # in elements
_CAST_TARGETS = {DTYPES[name] for name in ("float16", "bfloat16", "float32")}
_OPAQUE = Medium.OPAQUE  # an enum's attributes are slow to look up


def engine_casts(source: DType, target: DType) -> bool:
    return source.kind == "float" and target in _CAST_TARGETS


def is_native(tensor: Expression) -> bool:
    """Whether the engine computes it in one pass. It leaves the rest to torch."""
    if type(tensor) is Cast:
        source = tensor.source
        return tensor.is_checked and engine_casts(source.dtype, tensor.dtype) and is_stored(source)
    if type(tensor) is Quantized:
        return tensor.is_whole and _is_gathered(tensor.source)
    if type(tensor) is Joined and not is_stored(tensor):
        return all(type(own) is not Quantized and is_native(own) for _, own in tensor.pieces)
    return not isinstance(tensor, (Arithmetic, Product, Rescaled))


def is_direct(tensor: Expression, place: Place) -> bool:
    """Whether the engine can write it straight into its place."""
    medium, _, byte_strides, _ = place
    if medium is _OPAQUE:
        return False
    view = tensor.source if type(tensor) is Cast else tensor
    if type(view) is Stored and not (view.byte_strides or byte_strides):
        return view is tensor or is_native(tensor)
    if not is_native(tensor):
        return False
    if type(tensor) is Quantized:
        return not byte_strides
    if medium is Medium.HOST:
        return True
    itemsize, enough_bytes = tensor.dtype.itemsize, MIN_WRITE_BYTES[medium]
    if medium is Medium.FILE and byte_strides:  # no gathering makes a column block's rows longer
        enough_bytes = min(enough_bytes, rows_of(tensor.shape, byte_strides, itemsize)[0])
    may_turn = medium is Medium.FILE or tensor.nbytes <= MAX_TURNED_ON_HOST_BYTES
    return all(
        _write_bytes(copy, itemsize, may_turn) >= enough_bytes
        # A file's blocks come in its own order, so each would inflate the record again.
        or (medium is Medium.FILE and isinstance(copy.view.record.source, Inflated))
        for copy in copies_of(tensor, byte_strides)
    )


def scratch_order(tensor: Expression, place: Place) -> list[int] | None:
    """For a GPU: an order of the axes in which the engine can write it, for torch to rearrange."""
    order = storage_order(tensor) if place.medium is Medium.GPU else None
    if order and is_direct(tensor, place._replace(byte_strides=dense_strides(tensor, order))):
        return order
    return None


def dense_strides(tensor: Expression, order: Sequence[int]) -> Shape | None:
    """The byte strides that lay it out without gaps, with its axes in this order."""
    shape, itemsize = tensor.shape, tensor.dtype.itemsize
    steps = dict(zip(order, contiguous_strides(tuple(shape[axis] for axis in order), itemsize)))
    return unless_contiguous(shape, tuple(steps[axis] for axis in range(len(shape))), itemsize)


def blocks_of(tensor: Expression, place: Place, max_elements: int) -> Iterator[Box]:
    """Boxes in the stored order. A file wants long runs, so it gets them in its own, but with a few
    stored neighbours each: single elements would read every cache line and page many times."""
    shape, order = tensor.shape, storage_order(tensor)
    if place.medium is not Medium.FILE or not order:
        yield from boxes(shape, max_elements, order)
        return
    inner = order[-1]
    width = min(shape[inner], MIN_STORED_RUN, max_elements)
    if width * prod(shape[inner + 1 :]) <= max_elements:
        yield from boxes(shape, max_elements)
        return
    for start in range(0, shape[inner], width):
        band = slice(start, min(start + width, shape[inner]))
        for box in boxes((*shape[:inner], 1, *shape[inner + 1 :]), max_elements // width):
            yield (*box[:inner], band, *box[inner + 1 :])


def storage_order(tensor: Expression) -> list[int] | None:
    """The axes from the widest stride down: cutting them so reads a transposed tensor once."""
    while type(tensor) is not Stored:
        if isinstance(tensor, (Product, Quantized)) or not tensor.nbytes:
            return None
        tensor = (
            next(iter(tensor.pieces)).tensor if type(tensor) is Joined else operands_of(tensor)[0]
        )
    shape, strides = tensor.shape, strides_of(tensor)
    # Pieces are stacked along an axis in which each has the length 1.
    return sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))


def staging_order(requests: Sequence[Request]) -> list[int]:
    """The indexes of those to stage. A weight's results are staged together, codes first."""
    groups: dict[Expression | int, list[int]] = {}
    for index, (_, tensor, place) in enumerate(requests):
        if not ((place is HOST and type(tensor) is Stored) or is_direct(tensor, place)):
            result = whole_result(tensor)
            groups[result.source if result else index] = [] if result else [index]
    if not groups:
        return []
    for index, request in enumerate(requests):
        result = whole_result(request.tensor)
        if result and result.source in groups:
            group = groups[result.source]
            group.insert(0 if result.is_codes else len(group), index)
    return [index for group in groups.values() for index in group]


def whole_result(tensor: Expression) -> Quantized | None:
    """The result of a quantization that a tensor is, or is a cast of."""
    result = tensor.source if type(tensor) is Cast else tensor
    return result if type(result) is Quantized and result.is_whole else None


def _is_gathered(weight: Expression) -> bool:
    """Whether the engine can read a weight that it quantizes. It takes float64 as float32."""
    if type(weight) is Cast:
        return weight.source.dtype.kind == "float" and is_stored(weight.source)
    return type(weight) is not Quantized and is_native(weight)


def _write_bytes(copy: Copy, to_itemsize: int, may_turn: bool) -> float:
    """The length of the runs that the engine's workers would put, where it matters."""
    run = copy.run_bytes // copy.view.dtype.itemsize * to_itemsize
    *outer, (count, _, to_stride) = copy.axes or [(1, 0, run)]
    if to_stride == run:
        return run * count if outer else float("inf")
    if may_turn and outer and run == to_itemsize == outer[-1][2]:  # transposed a chunk at a time
        return run * min(outer[-1][0], CHUNK_BYTES // max(outer[-1][1], 1))
    return run
