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
    Joined,
    Quantized,
    operands_of,
    quantized,
)
from lazyload.core.extension import native
from lazyload.core.limits import MIB
from lazyload.core.manifest import Stored
from lazyload.core.slicing import crop
from lazyload.core.strides import Box, boxes, strides_of
from lazyload.engine.engine import Engine
from lazyload.planning.requests import HOST, Medium, Request
from lazyload.planning.route import is_native, whole_result

BLOCK_BYTES = 4 * MIB  # with all that a block is computed from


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
        # Of the codes that were staged last, block by block, so that their weight is read once.
        self._scales: dict[Quantized, ctypes.Array[ctypes.c_char]] = {}

    def blocks(self, request: Request) -> Blocks:
        """A block lasts until the next. Closing the generator early cancels the engine."""
        name, tensor, place = request
        order = None if place.medium is Medium.FILE else _storage_order(tensor)
        result, max_elements = whole_result(tensor), BLOCK_BYTES // _element_bytes(tensor)
        if result and not result.is_codes:  # cut between the same rows as its codes
            codes = quantized(result.source, result.quantizer, result.quantizer.results[0])
            max_elements = min(max_elements, BLOCK_BYTES // (codes.nbytes // codes.shape[0]))
        else:
            self._scales.clear()
        cuts = boxes(tensor.shape, max_elements, order)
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
                    ready = box, coming.result()
            except BaseException:
                self._engine.cancel()  # the pool waits for its thread, which gets no Ctrl-C
                raise
        if ready:
            yield ready

    def release(self) -> None:
        self._buffers.clear()
        self._scales.clear()

    def _evaluate(self, name: str, tensor: Expression, level: int) -> Block:
        """Blocks take turns at levels 0 and 1, and their operands must touch neither."""
        if level not in self._buffers or len(self._buffers[level]) < tensor.nbytes:
            # Pages cost nothing until they are written, so one size serves nearly all blocks.
            nbytes = max(tensor.nbytes, BLOCK_BYTES)
            self._buffers[level] = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        block = Block(tensor, self._buffers[level])
        if not is_native(tensor):
            operands = (self._evaluate(name, each, level + 2) for each in _inputs(tensor))
            self._calculate(name, block, operands)
        elif type(tensor) is Quantized:
            self._quantize(name, tensor, block.address)
        else:
            request = Request(name, tensor, HOST)
            self._engine.copy([request], [block.address], native.host_sink(True))
        return block

    def _quantize(self, name: str, tensor: Quantized, address: int) -> None:
        if tensor in self._scales:
            ctypes.memmove(address, self._scales[tensor], tensor.nbytes)
            return
        others = tensor.quantizer.results[1:] if tensor.is_codes else ()
        scales = [quantized(tensor.source, tensor.quantizer, each) for each in others]
        buffers = [ctypes.create_string_buffer(each.nbytes) for each in scales]
        requests = [Request(name, each, HOST) for each in (tensor, *scales)]
        addresses = [address, *map(ctypes.addressof, buffers)]
        self._engine.quantize(requests, addresses, native.host_sink(True))
        self._scales.update(zip(scales, buffers))


def _inputs(tensor: Expression) -> Sequence[Expression]:
    if type(tensor) is Quantized:
        return [quantized(tensor.source, tensor.quantizer, tensor.result)]
    return operands_of(tensor)


def _element_bytes(tensor: Expression) -> int:
    """What one element takes on its way. Integers are widened to check their range."""
    if is_native(tensor):
        return tensor.dtype.itemsize
    own = 8 if tensor.dtype.kind == "integer" else tensor.dtype.itemsize
    if type(tensor) is Quantized:  # it is cut from whole rows
        (whole,) = _inputs(tensor)
        return own + -(-whole.nbytes // prod(tensor.shape))
    if type(tensor) is Arithmetic:
        own = tensor.working_bytes()
    return own + max(map(_element_bytes, _inputs(tensor)), default=0)


def _storage_order(tensor: Expression) -> list[int] | None:
    """The axes from the widest stride down: cutting them so reads a transposed tensor once."""
    while type(tensor) is not Stored:
        if type(tensor) is Quantized or not tensor.nbytes:
            return None
        tensor = (
            next(iter(tensor.pieces)).tensor if type(tensor) is Joined else operands_of(tensor)[0]
        )
    strides = strides_of(tensor)
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
