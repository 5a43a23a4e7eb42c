"""A dict of lazy tensors, and the block in which their engine stays warm."""

from __future__ import annotations

from collections import OrderedDict
from math import prod
from typing import Any, Dict, Iterable
from weakref import WeakSet

import torch
from torch.nn.modules import module as hooks

from lazyload.core.views import Geometry
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.operations import dense_strides
from lazyload.lazy.reader import Reader
from lazyload.lazy.tensor import LazyTensor, materialize
from lazyload.planning.requests import Plan
from lazyload.planning.specs import TensorSpec, TensorSpecs, distinct
from lazyload.resources.fit import check_fit
from lazyload.runtime import devices
from lazyload.runtime.dtensor import local_tensor


class LazyStateDict(Dict[str, torch.Tensor]):
    def __init__(self, specs: TensorSpecs, reader: Reader) -> None:
        with torch.inference_mode(False):
            made = {spec.name: _lazy_tensor(spec, reader) for spec in distinct(specs)}
        super().__init__((name, made[spec.name]) for name, spec in specs.items())
        self._reader = reader
        self._metadata: dict[str, Any] = {}  # the modules' versions, which load_state_dict reads
        self._hooks: list[Any] = []
        self._modules: WeakSet[torch.nn.Module] = WeakSet()

    def __enter__(self) -> LazyStateDict:
        self._hooks.append(hooks.register_module_buffer_registration_hook(self._hold))
        self._hooks.append(hooks.register_module_parameter_registration_hook(self._hold))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Parameters and buffers that are still lazy are read, and become ordinary."""
        self._hooks.pop().remove()
        self._hooks.pop().remove()
        try:
            if error_type is None:
                held = [*LazyTensor.held.values(), *_lazies_in(self._modules)]
                materialize(lazy for lazy in held if lazy._view.buffer.reader is self._reader)
                self._reader.finish()
        finally:
            self._reader.close()

    def _hold(self, module: torch.nn.Module, name: str, tensor: Any) -> None:
        lazy = local_tensor(tensor)
        if type(lazy) is LazyTensor:
            LazyTensor.held[id(lazy)] = lazy
            self._modules.add(module)

    def __reduce__(self) -> Any:
        return OrderedDict, (), {"_metadata": self._metadata}, None, iter(self.items())


def _lazies_in(modules: Iterable[torch.nn.Module]) -> list[LazyTensor]:
    tables = [table for m in modules for table in (m._parameters, m._buffers, vars(m))]
    found = (local_tensor(value) for table in tables for value in table.values())
    return [value for value in found if type(value) is LazyTensor]


def _lazy_tensor(spec: TensorSpec, reader: Reader) -> LazyTensor:
    name, shape = spec.name, spec.shape
    buffer = Buffer(reader, name, spec.tensor, devices.torch_dtype(spec.dtype, name), devices.CPU)
    return LazyTensor(View(buffer, Geometry(shape, dense_strides(shape), 0)))


def materialize_model(model: torch.nn.Module) -> None:
    """Reads the parameters and buffers that are still lazy, once they are known to fit the host."""
    lazies = _lazies_in(model.modules())
    unread = {lazy._view for lazy in lazies if lazy._view.buffer.real is None}
    sizes = [
        prod(shape) * b.dtype.itemsize for b, (shape, _, _) in unread if b.device.type == "cpu"
    ]
    if sizes:
        needs = devices.memory_needs(Plan((), {"cpu": sizes}, 0))
        check_fit(
            type(model).__name__, {0: needs}, lambda _: "Load it to a GPU, or in a smaller dtype."
        )
    materialize(lazies)
