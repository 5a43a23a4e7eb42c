"""Makes the tensors of one checkpoint: lazy ones, or on an old torch, ones that map the file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

import torch

from lazyload import lazy
from lazyload.core.dtypes import UINT8
from lazyload.core.expression import Expression
from lazyload.core.limits import KIB
from lazyload.core.views import Geometry
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.operations import dense_strides
from lazyload.patching.file_reader import FileReader
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, memory, torch_private

if TYPE_CHECKING:
    from lazyload.api.options import Options

# torch reads some tensors without asking them: a generator's state, and the numbers in
# `torch.tensor([step, loss])`.
MAX_STATE_BYTES, MAX_NUMBERS_BYTES = 64 * KIB, KIB


class Tensors:
    """With `is_open_ended`, they go to code that knows nothing of lazy tensors."""

    def __init__(
        self, tensors: Mapping[str, Expression], options: Options, is_open_ended: bool
    ) -> None:
        self.specs = {name: TensorSpec(name, tensor) for name, tensor in tensors.items()}
        self._max_eager_bytes = MAX_NUMBERS_BYTES if is_open_ended else 0
        self.reader = FileReader(self.specs, options, is_open_ended)
        if lazy.is_supported():
            from lazyload.patching.owners import allow_data_assignment

            allow_data_assignment(self.reader)

    def get(self, name: str, device: torch.device) -> torch.Tensor:
        """In the way that takes the least memory. On an old torch, have the reader check it too."""
        if self.can_be_lazy(name, device):
            shape = self.specs[name].shape
            return lazy_tensor(self.buffer(name, device), Geometry(shape, dense_strides(shape), 0))
        mapped = None if lazy.is_supported() or device.type != "cpu" else self.reader.mapped(name)
        return self.read(name, device) if mapped is None else mapped

    def can_be_lazy(self, name: str, device: torch.device) -> bool:
        spec = self.specs[name]
        is_state = spec.dtype is UINT8 and len(spec.shape) == 1
        is_eager = spec.nbytes <= (MAX_STATE_BYTES if is_state else self._max_eager_bytes)
        return lazy.is_supported() and device.type in ("cpu", "cuda") and not is_eager

    def buffer(self, name: str, device: torch.device) -> Buffer:
        spec = self.specs[name]
        dtype = devices.torch_dtype(spec.dtype, name)
        return Buffer(self.reader, name, spec.tensor, dtype, device)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        buffer, shape = self.buffer(name, device), self.specs[name].shape
        if device.type == "meta" or not buffer.count:
            return memory.empty(shape, buffer.dtype, device)
        return buffer.read().view(shape).detach()


def empty_storage(nbytes: int, device: torch.device) -> Any:
    return torch_private.untyped_storage(memory.empty((nbytes,), torch.uint8, device))


def lazy_tensor(buffer: Buffer, geometry: Geometry) -> torch.Tensor:
    from lazyload.lazy.tensor import LazyTensor

    return LazyTensor(View(buffer, geometry))
