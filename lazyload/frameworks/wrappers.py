"""Sees through torch's wrappers: DDP, DataParallel, torch.compile and activation checkpointing."""

from __future__ import annotations

from collections import OrderedDict
from copy import copy
from functools import lru_cache
from typing import Any, Callable, Optional, Tuple

import torch
from torch import nn

from lazyload.runtime import memory, torch_private

WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule"}
WRAPPERS |= {"ActivationWrapper", "CheckpointWrapper"}  # torch 1.12 has only the second


Inside = Callable[[Any], Optional[Tuple[str, nn.Module]]]  # a wrapper's child, and its name


def in_torch_wrapper(module: object) -> tuple[str, nn.Module] | None:
    if isinstance(module, nn.Module) and _is_wrapper_class(module.__class__):
        return next(module.named_children(), None)
    return None


def unwrap(module: nn.Module, inside: Inside = in_torch_wrapper) -> nn.Module:
    """The model inside any wrappers around the whole of it."""
    while inner := inside(module):
        module = inner[1]
    return module


def plain_names(module: nn.Module, inside: Inside = in_torch_wrapper) -> Callable[[str], str]:
    """From a key of its state dict, or a parameter's name, to the name without wrappers' parts.

    The module's own tree decides, so a layer that its author called `module` keeps that name.
    """

    @lru_cache(maxsize=None)
    def plain_prefix(path: str) -> str:
        at: object = module
        kept = ""
        for part in path.split(".") if path else ():
            inner = inside(at)
            while inner and part != inner[0]:  # checkpointing hides its part from the state dict
                at = inner[1]
                inner = inside(at)
            at = inner[1] if inner else getattr(at, part, None)
            if not inner:
                kept += f"{part}."
        return kept

    def plain(name: str) -> str:
        path, _, last = name.rpartition(".")
        return plain_prefix(path) + last

    return plain


def stand_in(module: nn.Module, inside: Inside = in_torch_wrapper) -> Any:
    """The model as it was built, before wrappers and `fully_shard`, on the meta device.

    A framework's code can be run on it without harm: it goes by names and classes, and may write.
    """
    made: dict[int, Any] = {}

    def tensor_like(tensor: Any) -> Any:
        if tensor is not None and id(tensor) not in made:
            shape = () if nn.parameter.is_lazy(tensor) else tensor.shape
            meta = memory.empty(shape, tensor.dtype, torch.device("meta"))
            made[id(tensor)] = (
                nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta
            )
            if not memory.is_wrapper(tensor):  # a quantizer's state_dict() may look at them
                vars(made[id(tensor)]).update(vars(tensor))
        return made.get(id(tensor))

    def module_like(module: Any) -> Any:
        module = unwrap(module, inside)
        if module is not None and id(module) not in made:
            kind = type(module)
            is_sharded = any(base.__name__ == "FSDPModule" for base in kind.__bases__)
            twin: nn.Module = object.__new__(kind.__bases__[-1] if is_sharded else kind)
            made[id(module)] = twin
            for key, value in vars(module).items():
                vars(twin)[key] = copy(value) if type(value) in (dict, OrderedDict, set) else value
            likes: dict[int, Callable[[Any], Any]] = {
                id(torch_private.own_parameters(twin)): tensor_like,
                id(torch_private.own_buffers(twin)): tensor_like,
                id(torch_private.own_modules(twin)): module_like,
            }
            # New tables, since one that offloads is no dict, and would write to the real weights.
            for key, table in [item for item in vars(twin).items() if id(item[1]) in likes]:
                like = likes[id(table)]
                vars(twin)[key] = OrderedDict((name, like(each)) for name, each in table.items())
        return made.get(id(module))

    return module_like(module)


def _is_wrapper_class(kind: type) -> bool:
    return any(b.__name__ in WRAPPERS and b.__module__.startswith("torch.") for b in kind.__mro__)
