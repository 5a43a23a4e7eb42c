"""Finds the lazy tensors that modules and optimizers keep. torch tells nobody of most of them."""

from __future__ import annotations

import gc
from argparse import Namespace
from collections import UserDict, UserList, deque
from dataclasses import is_dataclass
from functools import lru_cache, partial
from itertools import chain, compress, repeat, starmap
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, Iterable

import torch

from lazyload.lazy.materialize import materialize
from lazyload.lazy.reader import Reader
from lazyload.lazy.wrapper import Wrapper
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import is_dtensor, local_tensor

_OWNERS = (torch.nn.Module, torch.optim.Optimizer)
_SEQUENCES = (list, tuple, set, frozenset, deque)


@lru_cache(maxsize=256)
def _is_record(kind: type) -> bool:
    return is_dataclass(kind) or issubclass(kind, (SimpleNamespace, Namespace, UserDict, UserList))


def every_owner() -> list[Any]:
    """The modules and optimizers of this process."""
    objects: list[Any] = []
    owners: list[Any] = []
    are_owners = map(issubclass, map(type, objects), repeat(_OWNERS))
    steps = [
        partial(objects.extend, chain.from_iterable(starmap(gc.get_objects, [()]))),
        partial(owners.extend, compress(objects, are_owners)),
        objects.clear,
    ]
    # In one call into C: a thread that ran between them could fail to resize a tuple that we hold.
    list(map(methodcaller("__call__"), steps))
    return owners


class Kept:
    """The lazy tensors among `values`, in their attributes and gradients, and in containers."""

    def __init__(self, values: Iterable[Any], skipped: Any = None) -> None:
        self.lazies: list[Wrapper] = []
        self._gradients: list[tuple[torch.Tensor, Wrapper]] = []
        pending, seen = list(values), {id(skipped): skipped}
        with torch_private.no_subclass_functions():
            while pending:
                value = pending.pop()
                inner = self._inside(value) if id(value) not in seen else None
                if inner:
                    seen[id(value)] = value
                    pending += inner

    def _inside(self, value: Any) -> list[Any] | None:
        kind: Any = type(value)
        if issubclass(kind, dict):
            return list(dict.values(value))
        if issubclass(kind, _SEQUENCES):
            return list(value)
        if issubclass(kind, _OWNERS):
            return [vars(value)]
        if not issubclass(kind, torch.Tensor):
            return gc.get_referents(value) if _is_record(kind) else None  # slots and attributes
        if isinstance(value, Wrapper):
            self.lazies.append(value)
        elif (
            value.requires_grad
            and not torch_private.is_view(value)
            and value.is_leaf
            and isinstance(value.grad, Wrapper)
        ):
            self._gradients.append((value, value.grad))
            self.lazies.append(value.grad)
        # Other subclasses, such as torchao's, have their parts among their attributes.
        inner = [own for name, own in vars(value).items() if name not in ("_view", "_lineage")]
        return [*inner, local_tensor(value)] if is_dtensor(value) else inner

    def materialize(self, reader: Reader | None = None) -> None:
        """Those that need one reader, or all."""
        lazies = (lazy for lazy in self.lazies if isinstance(lazy, Wrapper))
        materialize(own for own in lazies if not reader or reader in own._view.buffer.reader.parts)
        for tensor, gradient in self._gradients:
            tensor.grad = gradient  # torch still refers to what it was before
