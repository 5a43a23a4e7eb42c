"""Saved values whose tensors are not read yet, and where each tensor will go."""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable

import torch

from lazyload.core.expression import Expression, cast
from lazyload.model.placement import Placement, requests_for
from lazyload.model.tensors import ModelTensor
from lazyload.planning.requests import Request
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, memory
from lazyload.runtime.dtensor import is_dtensor

META = torch.device("meta")


@dataclass(eq=False)
class Slot:
    """Stands for a saved tensor. Unless it is placed, it becomes a plain tensor on the host."""

    name: str
    saved: Expression
    device: torch.device = devices.CPU
    template: torch.Tensor | None = None  # has its dtype, strides and sharding, on the meta device
    held_bytes: int = 0  # of the device's memory, which are freed for it

    @property
    def dtype(self) -> torch.dtype:
        return devices.torch_dtype(self.saved.dtype, self.name)

    def place(self, like: torch.Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """With the strides and the sharding of `like`, if it has the same shape."""
        shape = self.saved.shape
        if is_dtensor(like):
            template = Placement(META, dtype).allocate(like)
            if shape != like.shape:
                template = template.new_empty(shape)  # a replica on each rank
            self.device, self.template = device, template
        elif shape == like.shape and like.layout is torch.strided and not memory.is_wrapper(like):
            self.device, self.template = device, Placement(META, dtype).allocate(like)
        else:
            self.place_whole(device, dtype)

    def place_whole(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.template = device, memory.empty(self.saved.shape, dtype, META)

    def requests(self) -> list[Request]:
        template, tensor = self._template(), self.saved
        dtype = devices.dtype_of(template.dtype) or tensor.dtype
        if dtype.kind != tensor.dtype.kind:  # torch casts even integers to a parameter's dtype
            tensor = cast(tensor, dtype, is_checked=False)
        entry, placement = ModelTensor(self.name, template), Placement(self.device, template.dtype)
        made = list(requests_for(entry, TensorSpec(self.name, tensor), placement, is_kept=False))
        return [
            each._replace(place=each.place._replace(held_bytes=self.held_bytes // len(made)))
            for each in made
        ]

    def allocate(self) -> torch.Tensor:
        template = self._template()
        return Placement(self.device, template.dtype).allocate(template)

    def _template(self) -> torch.Tensor:
        if self.template is None:
            return memory.empty(self.saved.shape, self.dtype, META)
        return self.template


@dataclass
class Restore:
    """How one part of a state is restored: its slots are read, and then `load` gets `value`."""

    value: Any = None
    load: Callable[[Any], object] = lambda _: None
    release: Callable[[], None] = lambda: None  # frees the tensors that `value` replaces
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def map_slots(value: Any, change: Callable[[Slot], Any]) -> Any:
    """A copy with `change(slot)` for each slot. What was shared stays so."""
    made: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if not isinstance(item, (Slot, dict, list, tuple, set, frozenset, deque)):
            return item
        if id(item) not in made:
            made[id(item)] = change(item) if isinstance(item, Slot) else rebuilt(item)
        return made[id(item)]

    def rebuilt(item: Any) -> Any:
        if isinstance(item, dict):
            return dict_like(item, [(visit(key), visit(each)) for key, each in item.items()])
        if isinstance(item, deque):
            return deque(map(visit, item), item.maxlen)
        return type(item)(map(visit, item))

    return visit(value)


def slots_in(value: Any) -> list[Slot]:
    found: list[Slot] = []
    map_slots(value, found.append)
    return found


def dict_like(model: dict[Any, Any], pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Keeps the class, a defaultdict's factory, and a state dict's `_metadata`."""
    made = copy.copy(model)
    made.clear()
    for key, value in pairs:
        made[key] = value
    return made
