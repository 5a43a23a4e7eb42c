"""A dict of lazy tensors, and the block in which their engine stays warm."""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from itertools import chain
from math import prod
from typing import Any, Dict
from weakref import WeakSet

import torch
from torch.nn.modules import module as hooks

from lazyload.core.views import Geometry
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.joint import readers_of
from lazyload.lazy.operations import dense_strides
from lazyload.lazy.owners import Kept, every_owner
from lazyload.lazy.reader import Reader
from lazyload.lazy.results import hold_for_results
from lazyload.lazy.tensor import LazyTensor
from lazyload.lazy.wrapper import live_tensors
from lazyload.planning.requests import Plan
from lazyload.planning.specs import TensorSpec, TensorSpecs, distinct
from lazyload.resources.fit import check_fit
from lazyload.runtime import devices, torch_private
from lazyload.runtime.dtensor import local_tensor


class LazyStateDict(Dict[str, torch.Tensor]):
    def __init__(self, specs: TensorSpecs, reader: Reader) -> None:
        with torch.inference_mode(False):
            made = {spec.name: lazy_tensor(spec, reader) for spec in distinct(specs)}
        super().__init__((name, made[spec.name]) for name, spec in specs.items())
        self._reader = reader
        self._metadata: dict[str, Any] = {}  # the modules' versions, which load_state_dict reads
        self._hooks: list[Any] = []
        self._modules: WeakSet[torch.nn.Module] = WeakSet()

    def __enter__(self) -> LazyStateDict:
        self._hooks.append(hooks.register_module_buffer_registration_hook(self._register))
        self._hooks.append(hooks.register_module_parameter_registration_hook(self._register))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Parameters, and what modules and optimizers keep, are read and become ordinary."""
        self._hooks.pop().remove()
        self._hooks.pop().remove()
        readers = readers_of(self._reader)
        try:
            if error_type is None:
                owners = every_owner() if self.is_used_elsewhere() else []
                kept = Kept([*LazyTensor.owned.values(), *self._modules, *owners], skipped=self)
                kept.materialize(self._reader)
                for reader in readers:
                    reader.finish()
        finally:
            for reader in readers:
                reader.close()
        hold_for_results(self._reader)

    def is_used_elsewhere(self) -> bool:
        """Whether more than this dict refers to its tensors. It can save a slow search."""
        own = Counter(map(id, self.values()))
        tensors = [object(), *chain.from_iterable(map(live_tensors, readers_of(self._reader)))]
        unused, *counts = map(sys.getrefcount, tensors)
        with torch_private.no_subclass_functions():
            return any(
                count - unused > own[id(lazy)]
                or not own[id(lazy)]
                or torch_private.use_count(lazy) > 1  # torch refers to it, as to a gradient
                for count, lazy in zip(counts, tensors[1:])
            )

    def _register(self, module: torch.nn.Module, name: str, tensor: Any) -> None:
        lazy = local_tensor(tensor)
        if type(lazy) is LazyTensor:
            LazyTensor.owned[id(lazy)] = lazy
            self._modules.add(module)

    def __reduce__(self) -> Any:
        return OrderedDict, (), {"_metadata": self._metadata}, None, iter(self.items())


def lazy_tensor(spec: TensorSpec, reader: Reader) -> LazyTensor:
    name, shape = spec.name, spec.shape
    buffer = Buffer(reader, name, spec.tensor, devices.torch_dtype(spec.dtype, name), devices.CPU)
    return LazyTensor(View(buffer, Geometry(shape, dense_strides(shape), 0)))


def materialize_model(model: torch.nn.Module) -> None:
    """Reads what the model keeps that is still lazy, once it is known to fit the host."""
    kept = Kept([model])
    unread = {lazy._view for lazy in kept.lazies if lazy._view.buffer.real is None}
    sizes = [
        prod(shape) * b.dtype.itemsize for b, (shape, _, _) in unread if b.device.type == "cpu"
    ]
    if sizes:
        needs = devices.memory_needs(Plan((), {"cpu": sizes}, 0))
        check_fit(
            type(model).__name__, {0: needs}, lambda _: "Load it to a GPU, or in a smaller dtype."
        )
    kept.materialize()
