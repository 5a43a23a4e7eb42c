"""Where requests go. A sink knows each request's place by the request's index."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Callable, Iterable, Sequence

from lazyload.core.extension import native
from lazyload.core.strides import Box
from lazyload.engine.descriptors import pack, pairs
from lazyload.engine.engine import file_errors
from lazyload.engine.staging import Block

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


class FileSink(Sink):
    """An existing file. Each request has a span of it, which is checksummed as it is written."""

    def __init__(self, path: str, nbytes: int, spans: Sequence[tuple[int, int]]) -> None:
        self._spans = spans
        with file_errors():
            edges = pack(edge for span in spans for edge in span)
            self._native = native.file_sink(os.fsencode(path), nbytes, edges)

    def for_engine(self, device: str) -> _native.Sink:
        return self._native

    def address(self, index: int) -> int:
        return self._spans[index][0]

    def put(self, index: int, blocks: Iterable[tuple[Box, Block]]) -> None:
        position = self.address(index)
        for _, block in blocks:
            with file_errors():
                native.write_file(self._native, position, block.address, block.tensor.nbytes)
            position += block.tensor.nbytes

    def finish(self) -> dict[int, int]:
        """Syncs the file, and gives the CRC of each span that was written whole, by its index."""
        with file_errors():
            return dict(pairs(native.finish_file(self._native)))
