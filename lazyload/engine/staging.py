"""Computes a tensor on the host a bounded block at a time, where the engine can't place it."""

from __future__ import annotations

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Callable, Generator, Iterator, NamedTuple, Sequence, Tuple

from lazyload.core.expression import Expression, Joined, Quantized, operands_of, quantized
from lazyload.core.extension import native
from lazyload.core.limits import MIB
from lazyload.core.manifest import Stored
from lazyload.core.slicing import crop
from lazyload.core.strides import Box, boxes, strides_of
from lazyload.engine.engine import Engine
from lazyload.planning.requests import HOST, Medium, Request
from lazyload.planning.route import is_native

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

    def blocks(self, request: Request) -> Blocks:
        """A block lasts until the next. Closing the generator early cancels the engine."""
        name, tensor, place = request
        order = None if place.medium is Medium.FILE else _storage_order(tensor)
        cuts = boxes(tensor.shape, BLOCK_BYTES // _element_bytes(tensor), order)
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

    def _evaluate(self, name: str, tensor: Expression, level: int) -> Block:
        """Blocks take turns at levels 0 and 1, and their operands must touch neither."""
        if level not in self._buffers or len(self._buffers[level]) < tensor.nbytes:
            # Pages cost nothing until they are written, so one size serves nearly all blocks.
            nbytes = max(tensor.nbytes, BLOCK_BYTES)
            self._buffers[level] = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        block = Block(tensor, self._buffers[level])
        if is_native(tensor):
            request, sink = Request(name, tensor, HOST), native.host_sink(True)
            run = self._engine.quantize if type(tensor) is Quantized else self._engine.copy
            run([request], [block.address], sink)
        else:
            operands = (self._evaluate(name, each, level + 2) for each in _inputs(tensor))
            self._calculate(name, block, operands)
        return block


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
