"""Sees through torch's wrappers: DDP, DataParallel, torch.compile and activation checkpointing."""

from __future__ import annotations

from functools import lru_cache
from typing import Callable

from torch import nn

WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule"}
WRAPPERS |= {"ActivationWrapper", "CheckpointWrapper"}  # torch 1.12 has only the second


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside any wrappers around the whole of it."""
    while inner := _inside(module):
        module = inner[1]
    return module


def plain_names(module: nn.Module) -> Callable[[str], str]:
    """From a key of its state dict, or a parameter's name, to the name without wrappers' parts.

    The module's own tree decides, so a layer that its author called `module` keeps that name.
    """

    @lru_cache(maxsize=None)
    def plain_prefix(path: str) -> str:
        at: object = module
        kept = ""
        for part in path.split(".") if path else ():
            inner = _inside(at)
            while inner and part != inner[0]:  # checkpointing hides its part from the state dict
                at = inner[1]
                inner = _inside(at)
            at = inner[1] if inner else getattr(at, part, None)
            if not inner:
                kept += f"{part}."
        return kept

    def plain(name: str) -> str:
        path, _, last = name.rpartition(".")
        return plain_prefix(path) + last

    return plain


def _inside(module: object) -> tuple[str, nn.Module] | None:
    """A wrapper's child, and its name."""
    if isinstance(module, nn.Module) and _is_wrapper_class(module.__class__):
        return next(module.named_children(), None)
    return None


def _is_wrapper_class(kind: type) -> bool:
    return any(b.__name__ in WRAPPERS and b.__module__.startswith("torch.") for b in kind.__mro__)
