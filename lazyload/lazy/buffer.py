"""What a lazy tensor and all its views share, as real ones share a storage."""

from __future__ import annotations

from math import prod
from typing import Any, Callable, NamedTuple, Sequence

import torch

from lazyload.core.expression import Expression
from lazyload.core.manifest import Stored
from lazyload.core.slicing import reinterpret
from lazyload.core.views import Geometry, IrregularView, merge_axes, select
from lazyload.lazy import lock
from lazyload.lazy.reader import Reader
from lazyload.planning.requests import Request
from lazyload.runtime import devices, memory, places


class Buffer:
    """An expression never changes, so a copy is not touched by what happens to its source."""

    __slots__ = (
        "_sources",
        "_used",
        "count",
        "device",
        "dtype",
        "name",
        "reader",
        "real",
        "source",
        "tensors",
    )

    def __init__(
        self,
        reader: Reader,
        name: str,  # for messages
        source: Expression,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.reader, self.name, self.source = reader, name, source
        self.count, self.dtype, self.device = prod(source.shape), dtype, device
        self.real: torch.Tensor | None = None  # once something may write to it
        self.tensors: dict[int, Callable[[], Any]] = {}  # weak references, by their tensors' ids
        self._sources: dict[torch.dtype, Expression | None] | None = None  # as other dtypes
        self._used = 0.0  # how many bytes operations have read

    @property
    def owner(self) -> Buffer:
        """The buffer whose memory this one shares."""
        return self

    @property
    def has_one_dtype(self) -> bool:
        return not self.owner._sources

    def viewed_as(self, dtype: torch.dtype) -> Buffer:
        """It reads the buffer only if the bytes are not stored as they are, as after a cast."""
        owner = self.owner
        if dtype is owner.dtype:
            return owner
        sources = owner._sources = owner._sources or {}
        if dtype not in sources:
            known = devices.dtype_of(dtype)
            sources[dtype] = reinterpret(owner.source, known) if known else None
        if sources[dtype] is None:
            make_real([owner])
        return _Reinterpreted(owner, sources[dtype] or owner.source, dtype)

    def count_read(self, geometry: Geometry, share: float = 1) -> bool:
        """Counts an operation's read. True if its reader keeps what is read more than once."""
        owner = self.owner
        owner._used += min(prod(geometry.shape), self.count) * self.dtype.itemsize * share
        return self.reader.keeps_rereads and owner._used > owner.source.nbytes

    def expression_for(self, geometry: Geometry) -> Expression | None:
        """None if the view must be taken from real memory."""
        try:
            return select(self.source, geometry) if self.real is None else None
        except IrregularView:
            return None

    def read(self) -> torch.Tensor:
        """Flat."""
        return _read_all([self])[0] if self.real is None else self.real


class _Reinterpreted(Buffer):
    """Another buffer's bytes, as another dtype."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Buffer, source: Expression, dtype: torch.dtype) -> None:
        self.reader, self.name, self.source = owner.reader, owner.name, source
        self.count, self.dtype = owner.source.nbytes // dtype.itemsize, dtype
        self.device, self.tensors, self._owner = owner.device, owner.tensors, owner

    @property
    def owner(self) -> Buffer:
        return self._owner

    @property
    def real(self) -> torch.Tensor | None:  # type: ignore[override]
        real = self._owner.real
        return None if real is None else real[:0].view(self.dtype).as_strided((self.count,), (1,))


class View(NamedTuple):
    buffer: Buffer
    geometry: Geometry

    def read(self) -> torch.Tensor:
        """With its strides, since some results depend on them. It must not be written."""
        buffer, (shape, strides, _) = self
        if self.covers_buffer or not buffer.expression_for(self.geometry):
            return buffer.read().as_strided(*self.geometry)
        like = torch.empty_strided(shape, strides, device="meta")
        values = memory.empty(shape, buffer.dtype, buffer.device, memory.empty_like(like).stride())
        self.copy_to(values)
        return values

    def expression(self) -> Expression | None:
        """In the view's own shape. None if the view must be taken from real memory."""
        tensor = self.buffer.expression_for(self.geometry)
        try:
            return tensor and merge_axes(tensor, self.geometry.shape)
        except IrregularView:
            return None

    @property
    def covers_buffer(self) -> bool:
        return prod(self.geometry.shape) >= self.buffer.count

    def request_for(self, target: torch.Tensor) -> tuple[Request, torch.Tensor] | None:
        """For a writable target of this shape. Also gives the target in the request's shape."""
        buffer, geometry = self
        tensor = buffer.expression_for(geometry)
        if tensor and target.dtype is not buffer.dtype:
            buffer.reader.check_copy(buffer.name, tensor.dtype, target.dtype)
            tensor = buffer.reader.cast(tensor, target.dtype)
        if tensor is None:
            return None
        if tensor.shape != geometry.shape:
            target = target.view(tensor.shape)
        return Request(buffer.name, tensor, places.memory_of(target)), target

    def _run_for(self, target: torch.Tensor) -> tuple[Request, torch.Tensor] | None:
        """As `request_for`, in half the time, if both sides are one run of the same dtype."""
        buffer, (shape, strides, offset) = self
        source = buffer.source
        if type(source) is not Stored or source.byte_strides or buffer.real is not None:
            return None
        if not (
            target.dtype is buffer.dtype and target.stride() == strides and target.is_contiguous()
        ):
            return None
        dtype, _, _, record, start, _, fixes = source
        start += offset * dtype.itemsize
        run = Stored(dtype, shape, target.nbytes, record, start, None, fixes)
        return Request(buffer.name, run, places.new_place(target.device)), target

    def copy_to(self, target: torch.Tensor) -> None:
        found = self._run_for(target) or self.request_for(target)
        if found:
            self.buffer.reader.fill(found[:1], found[1:])
        else:
            target.copy_(self.buffer.read().as_strided(*self.geometry))


def make_real(buffers: Sequence[Buffer]) -> None:
    """Reads those that are not real yet, in one run for each reader."""
    with lock.tensors:
        by_reader: dict[Reader, list[Buffer]] = {}
        for buffer in dict.fromkeys(buffer.owner for buffer in buffers):
            buffer.reader.before_whole_read(buffer)
            if buffer.real is None:
                by_reader.setdefault(buffer.reader, []).append(buffer)
        for own in by_reader.values():
            for buffer, values in zip(own, _read_all(own)):
                buffer.real = values


def _read_all(buffers: Sequence[Buffer]) -> list[torch.Tensor]:
    """Flat. They have one reader."""
    with torch.inference_mode(False):
        targets = [memory.empty(b.source.shape, b.dtype, b.device) for b in buffers]
        requests = [Request(b.name, b.source, places.new_place(b.device)) for b in buffers]
        buffers[0].reader.fill(requests, targets)
        return [target.view(-1) for target in targets]
