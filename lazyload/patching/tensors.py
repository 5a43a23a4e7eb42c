"""Makes the tensors of one checkpoint: lazy ones, or on an old torch, ones that map the file."""

from __future__ import annotations

import mmap
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterable, Mapping

import torch

from lazyload import lazy
from lazyload.core.expression import Expression
from lazyload.core.manifest import Source, Stored
from lazyload.core.views import Geometry
from lazyload.distributed.group import may_have_neighbours
from lazyload.engine.engine import Engine
from lazyload.engine.progress import show_progress
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.operations import dense_strides
from lazyload.lazy.reader import Reader
from lazyload.patching.held_files import HeldPath
from lazyload.planning.specs import TensorSpec, distinct_bytes
from lazyload.runtime import devices, memory, torch_private

if TYPE_CHECKING:
    from lazyload.patching.patch import Options

# Without it, the kernel refuses a private mapping that is larger than the host's memory.
MAP_NORESERVE = 0x4000
MAX_EAGER_BYTES = 64 << 10


class Tensors:
    """With `is_open_ended`, they go to code that knows nothing of lazy tensors."""

    def __init__(
        self, tensors: Mapping[str, Expression], options: Options, is_open_ended: bool
    ) -> None:
        self.specs = {name: TensorSpec(name, tensor) for name, tensor in tensors.items()}
        self._reading = replace(options.reading(), is_shared=may_have_neighbours())
        # No block ends the load, so an unasked-for bar would never be closed.
        self._progress = show_progress("loading", distinct_bytes(self.specs), bool(options.progress))
        self._reader = Reader(self.specs, self._reading, self._progress)
        self._reader.keeps_rereads = is_open_ended
        weakref.finalize(self._reader, self._progress.close)
        self._mappings: dict[Source, _Mapping] = {}

    def get(self, name: str, device: torch.device) -> torch.Tensor:
        """In the way that takes the least memory. On an old torch, `check` it too."""
        if self.can_be_lazy(name, device):
            shape = self.specs[name].shape
            return lazy_tensor(self.buffer(name, device), Geometry(shape, dense_strides(shape), 0))
        mapped = None if lazy.is_supported() or device.type != "cpu" else self.mapped(name)
        return self.read(name, device) if mapped is None else mapped

    def can_be_lazy(self, name: str, device: torch.device) -> bool:
        """A generator's state is a few bytes, which torch reads without asking the tensor."""
        spec = self.specs[name]
        is_state = spec.dtype.name == "uint8" and len(spec.shape) == 1
        is_eager = not spec.nbytes or (is_state and spec.nbytes <= MAX_EAGER_BYTES)
        return lazy.is_supported() and device.type in ("cpu", "cuda") and not is_eager

    def buffer(self, name: str, device: torch.device) -> Buffer:
        spec = self.specs[name]
        dtype = devices.torch_dtype(spec.dtype, name)
        return Buffer(self._reader, name, spec.tensor, dtype, device)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        buffer, shape = self.buffer(name, device), self.specs[name].shape
        if device.type == "meta" or not buffer.count:
            return torch.empty(shape, dtype=buffer.dtype, device=device)
        return buffer.read().view(shape).detach()

    def mapped(self, name: str) -> torch.Tensor | None:
        """Writes to it stay in this process. None unless its values lie in a local file as is."""
        tensor = self.specs[name].tensor
        if type(tensor) is not Stored or tensor.byte_strides or tensor.fixes or not tensor.nbytes:
            return None
        source = tensor.record.source
        if not isinstance(source, Source) or len(source.extents) != 1:
            return None
        extent = source.extents[0]
        offset = extent.offset + tensor.record.offset + tensor.offset_bytes
        if not isinstance(extent.path, HeldPath) or offset % tensor.dtype.itemsize:
            return None
        if source not in self._mappings:
            try:
                self._mappings[source] = _Mapping(extent.path, extent.file_bytes)
            except OSError:  # a limit on the address space, or a mount that maps no files
                return None
        dtype, count = devices.torch_dtype(tensor.dtype, name), tensor.nbytes // tensor.dtype.itemsize
        with torch.inference_mode(False):
            flat = torch.frombuffer(self._mappings[source], dtype=dtype, count=count, offset=offset)
            return flat.view(tensor.shape).detach()

    def check(self, names: Iterable[str]) -> None:
        """Reads these against their checksums, since nothing sees a mapped tensor being read."""
        specs = [self.specs[name] for name in names]
        if specs and self._reading.verify:
            with Engine(specs, self._reading, self._progress) as engine:
                engine.finish()


class _Mapping(mmap.mmap):
    def __new__(cls, path: str, nbytes: int) -> Any:
        with open(path, "rb") as file:
            flags = mmap.MAP_PRIVATE | MAP_NORESERVE
            return super().__new__(cls, file.fileno(), nbytes, flags)  # type: ignore[call-arg]


def empty_storage(nbytes: int, device: torch.device) -> Any:
    return torch_private.untyped_storage(memory.empty((nbytes,), torch.uint8, device))


def lazy_tensor(buffer: Buffer, geometry: Geometry) -> torch.Tensor:
    from lazyload.lazy.tensor import LazyTensor

    with torch.inference_mode(False):
        return LazyTensor(View(buffer, geometry))
