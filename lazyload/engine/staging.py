"""Computes a tensor on the host a bounded block at a time, where the engine can't place it."""

from __future__ import annotations

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Callable, Generator, Iterator, NamedTuple, Sequence, Tuple

from lazyload.core.expression import (
    Arithmetic,
    Expression,
    Product,
    Quantized,
    Rescaled,
    cast,
    operands_of,
    quantized,
)
from lazyload.core.extension import native
from lazyload.core.limits import MIB
from lazyload.core.slicing import crop, narrow
from lazyload.core.strides import Box, boxes
from lazyload.engine.descriptors import arithmetic_dtype
from lazyload.engine.engine import Engine
from lazyload.planning.requests import HOST, Request
from lazyload.planning.route import blocks_of, is_native, whole_result
from lazyload.storage.parallel import result_of

BLOCK_BYTES = 4 * MIB  # with all that a block is computed from
FACTOR_BYTES = 8 * MIB  # of each factor of a product. A larger one is read anew for each block.
FACTOR_LEVEL = 1 << 20  # beyond those of any operand


class Block(NamedTuple):
    """The values of `tensor`, contiguous, at the start of a buffer that will be used again."""

    tensor: Expression
    buffer: mmap.mmap

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))


Blocks = Generator[Tuple[Box, Block], None, None]
# Works out the top node of a block's expression, from its operands in turn. It is given a name for
# its errors. It needs torch, which a conversion imports only when this is called.
Calculate = Callable[[str, Block, Iterator[Block]], None]


class Stager:
    def __init__(self, engine: Engine, calculate: Calculate) -> None:
        self._engine, self._calculate = engine, calculate
        self._buffers: dict[int, mmap.mmap] = {}
        self._factors: dict[int, Block] = {}  # by their levels
        # Of the codes that were staged last, block by block, so that their weight is read once.
        self._scales: dict[Quantized, ctypes.Array[ctypes.c_char]] = {}
        self._band: tuple[object, int] = None, 0  # that weight with its quantizer, and their rows

    def blocks(self, request: Request) -> Blocks:
        """A block lasts until the next. Closing the generator early cancels the engine."""
        name, tensor, place = request
        result = whole_result(tensor)
        if result:
            cuts = self._bands(tensor, result)
        else:
            cuts = blocks_of(tensor, place, BLOCK_BYTES // _element_bytes(tensor))
            self._scales.clear()
        if not is_native(tensor) or tensor.nbytes <= BLOCK_BYTES:
            yield from ((box, self._evaluate(name, crop(tensor, box), 0)) for box in cuts)
            return
        with ThreadPoolExecutor(1, "lazyload-block") as pool:  # reads one block ahead
            ready = None
            try:
                for number, box in enumerate(cuts):
                    coming = pool.submit(self._evaluate, name, crop(tensor, box), number % 2)
                    if ready:
                        yield ready
                    ready = box, result_of(coming)
            except BaseException:
                self._engine.cancel()  # the pool waits for its thread, which gets no Ctrl-C
                raise
        if ready:
            yield ready

    def release(self) -> None:
        self._buffers.clear()
        self._factors.clear()
        self._scales.clear()

    def _bands(self, tensor: Expression, result: Quantized) -> Iterator[Box]:
        """Whole rows of groups, one at least. Scales are cut where their codes were."""
        weight, group_rows = result.source, result.quantizer.group[0]
        if result.is_codes or self._band[0] != (weight, result.quantizer):
            nbytes = prod(tensor.shape) * _element_bytes(tensor)
            rows = max(BLOCK_BYTES * weight.shape[0] // nbytes // group_rows, 1) * group_rows
            self._band = (weight, result.quantizer), rows
            self._scales.clear()
        return boxes(tensor.shape, self._band[1] // result.result.cell[0] * prod(tensor.shape[1:]))

    def _block(self, tensor: Expression, level: int) -> Block:
        if level not in self._buffers or len(self._buffers[level]) < tensor.nbytes:
            # Pages cost nothing until they are written, so one size serves nearly all blocks.
            nbytes = max(tensor.nbytes, BLOCK_BYTES)
            self._buffers[level] = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        return Block(tensor, self._buffers[level])

    def _evaluate(self, name: str, tensor: Expression, level: int) -> Block:
        """Blocks take turns at levels 0 and 1, and their operands must touch neither."""
        block = self._block(tensor, level)
        if type(tensor) is Quantized and tensor.is_whole:
            self._quantize(name, tensor, block.address, level)
        elif isinstance(tensor, (Product, Rescaled)):
            self._calculate(name, block, self._pairs(name, tensor, level))
        elif is_native(tensor):
            request = Request(name, tensor, HOST)
            self._engine.copy([request], [block.address], native.host_sink(True))
        else:
            operands = (self._evaluate(name, each, level + 2) for each in _inputs(tensor))
            self._calculate(name, block, operands)
        return block

    def _pairs(self, name: str, tensor: Product | Rescaled, level: int) -> Iterator[Block]:
        if isinstance(tensor, Rescaled):
            yield self._evaluate(name, tensor.source, level + 2)
            yield self._factor(name, tensor.norms, FACTOR_LEVEL)
            return
        axis, rank = len(tensor.shape), tensor.left.shape[-1]
        step = max(1, FACTOR_BYTES * rank // max(tensor.left.nbytes, tensor.right.nbytes))
        for start in range(0, rank, step):
            for own_level, factor in enumerate((tensor.left, tensor.right), FACTOR_LEVEL):
                yield self._factor(
                    name, narrow(factor, axis, start, min(start + step, rank)), own_level
                )

    def _factor(self, name: str, tensor: Expression, level: int) -> Block:
        """Kept at a level of its own, since the next block needs one of two factors again."""
        block = self._factors.pop(level, None)
        if block is None or block.tensor != tensor:
            block = self._evaluate(name, tensor, level)
        self._factors[level] = block
        return block

    def _quantize(self, name: str, tensor: Quantized, address: int, level: int) -> None:
        if tensor in self._scales:
            ctypes.memmove(address, self._scales[tensor], tensor.nbytes)
            return
        others = tensor.quantizer.results[1:] if tensor.is_codes else ()
        scales = [quantized(tensor.source, tensor.quantizer, each) for each in others]
        buffers = [ctypes.create_string_buffer(each.nbytes) for each in scales]
        addresses = [address, *map(ctypes.addressof, buffers)]
        if is_native(tensor):
            requests = [Request(name, each, HOST) for each in (tensor, *scales)]
            self._engine.quantize(requests, addresses, native.host_sink(True))
        else:
            weight = cast(tensor.source, arithmetic_dtype(tensor.source))
            band = self._assemble(name, weight, level + 2)
            self._engine.quantize_block(name, tensor, band.address, [0, *addresses][-2:])
        self._scales.update(zip(scales, buffers))

    def _assemble(self, name: str, tensor: Expression, level: int) -> Block:
        """In parts, for a tensor that may be too large to work out at once."""
        block = self._block(tensor, level)
        address = block.address
        for box in boxes(tensor.shape, BLOCK_BYTES // _element_bytes(tensor)):
            part = self._evaluate(name, crop(tensor, box), level + 2)
            ctypes.memmove(address, part.address, part.tensor.nbytes)
            address += part.tensor.nbytes
        return block


def _inputs(tensor: Expression) -> Sequence[Expression]:
    if type(tensor) is Quantized and not tensor.is_whole:
        return [quantized(tensor.source, tensor.quantizer, tensor.result)]
    return operands_of(tensor)


def _element_bytes(tensor: Expression) -> int:
    """What one element takes on its way. Integers are widened to check their range."""
    if is_native(tensor):
        return tensor.dtype.itemsize
    own = 8 if tensor.dtype.kind == "integer" else tensor.dtype.itemsize
    if type(tensor) is Product:
        return own
    if type(tensor) is Rescaled:  # it is cut from whole rows
        return own + _element_bytes(tensor.source) * -(-tensor.source.nbytes // tensor.nbytes)
    if type(tensor) is Quantized:  # it is made from whole groups, or cut from them
        (whole,) = _inputs(tensor)
        return own + -(-whole.nbytes // prod(tensor.shape))
    if type(tensor) is Arithmetic:
        own = tensor.working_bytes()
    return own + max(map(_element_bytes, _inputs(tensor)), default=0)
