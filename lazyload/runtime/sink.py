"""torch's tensors as the sink of requests."""

from __future__ import annotations

from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Sequence

import torch

from lazyload.core.extension import native
from lazyload.core.manifest import Shape
from lazyload.core.strides import Box
from lazyload.engine.sink import Sink
from lazyload.engine.staging import Block
from lazyload.runtime import devices, memory
from lazyload.runtime.calculate import as_tensor

if TYPE_CHECKING:
    from lazyload import _native

_device = lru_cache(maxsize=None)(torch.device)
_host_sink = lru_cache(maxsize=None)(lambda: native.host_sink(False))


class TensorSink(Sink):
    """Has a tensor for each request, of its shape and dtype and with the strides of its place."""

    def __init__(self, targets: Sequence[torch.Tensor]) -> None:
        self._targets = targets

    def wait(self, device: str, idle: Callable[[], None]) -> None:
        devices.await_stream(_device(device), idle)

    def for_engine(self, device: str) -> _native.Sink:
        target = devices.cuda_target(_device(device))
        if target is None:
            return _host_sink()
        # A default stream's handle means another stream to the workers if it is the per-thread one,
        # or if the caller has its own context current, as with PyCUDA.
        devices.drain_stream(_device(device))
        return native.cuda_sink(*target)

    def address(self, index: int) -> int:
        return memory.address_of(self._targets[index])

    def put(self, index: int, blocks: Iterable[tuple[Box, Block]]) -> None:
        """A wrapper's slices may be copies, so it gets all its values in one copy_."""
        plain = target = self._targets[index]
        if memory.is_wrapper(target):
            plain = memory.empty(target.shape, target.dtype, target.device)
        for box, block in blocks:
            memory.copy_bits(as_tensor(block), plain[box])
        if plain is not target:
            memory.copy_bits(plain, target)
        devices.drain_stream(target.device)

    @contextmanager
    def scratch(self, index: int, box: Box, byte_strides: Shape | None) -> Iterator[int]:
        target = self._targets[index].detach()[box]
        strides = byte_strides and [stride // target.element_size() for stride in byte_strides]
        block = memory.empty(target.shape, target.dtype, target.device, strides)
        yield memory.address_of(block)
        memory.copy_bits(block, target)
        devices.drain_stream(target.device)
