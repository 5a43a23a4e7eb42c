"""Where requests go. A sink knows each request's place by the request's index."""

from __future__ import annotations

import os
from itertools import product
from typing import TYPE_CHECKING, Callable, ContextManager, Iterable, Sequence

from lazyload.core.extension import native
from lazyload.core.manifest import Shape
from lazyload.core.strides import Box, contiguous_strides
from lazyload.engine.descriptors import pack, pairs
from lazyload.engine.engine import file_errors
from lazyload.engine.staging import Block
from lazyload.planning.copies import rows_of
from lazyload.planning.requests import Request

if TYPE_CHECKING:
    from lazyload import _native


class Sink:
    def wait(self, device: str, idle: Callable[[], None]) -> None:
        """Returns once the places on this device may be written, calling `idle` until then."""

    def for_engine(self, device: str) -> _native.Sink:
        raise NotImplementedError

    def address(self, index: int) -> int:
        raise NotImplementedError

    def put(self, index: int, blocks: Iterable[tuple[Box, Block]]) -> None:
        """Takes a request that the engine can't write, in blocks from the host."""
        raise NotImplementedError

    def scratch(self, index: int, box: Box, byte_strides: Shape | None) -> ContextManager[int]:
        """The address of new memory beside a request's place, which then goes into this box."""
        raise NotImplementedError


class FileSink(Sink):
    """An existing file, whose records are checksummed as they are written."""

    def __init__(
        self,
        path: str,
        records: Sequence[tuple[int, int]],
        requests: Sequence[Request],
        offsets: Sequence[int],
        is_shared: bool = False,
    ) -> None:
        """`records` are in file order. Each request starts at an offset, and stays in a record."""
        self._requests, self._offsets = requests, offsets
        with file_errors():
            edges = pack(edge for record in records for edge in record)
            self._native = native.file_sink(os.fsencode(path), edges, is_shared)

    def for_engine(self, device: str) -> _native.Sink:
        return self._native

    def address(self, index: int) -> int:
        return self._offsets[index]

    def put(self, index: int, blocks: Iterable[tuple[Box, Block]]) -> None:
        _, tensor, place = self._requests[index]
        itemsize = tensor.dtype.itemsize
        strides = place.byte_strides or contiguous_strides(tensor.shape, itemsize)
        for box, block in blocks:
            first = self.address(index) + sum(cut.start * step for cut, step in zip(box, strides))
            run, axes = rows_of(block.tensor.shape, strides, itemsize)
            *outer, (count, stride) = axes or [(1, 0)]
            address = block.address
            with file_errors():
                for steps in product(*(range(0, n * step, step) for n, step in outer)):
                    native.write_file(self._native, address, first + sum(steps), run, count, stride)
                    address += run * count

    def finish(self) -> list[tuple[int, int]]:
        """Syncs the file. Gives, for each record, a share of its CRC and the bytes written."""
        with file_errors():
            return list(pairs(native.finish_file(self._native)))
