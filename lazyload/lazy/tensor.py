"""The tensor subclass, and the ways in which torch hands it a call."""

from __future__ import annotations

import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.overrides import TorchFunctionMode

from lazyload.lazy import lock, operations
from lazyload.lazy.dispatch import run_operator
from lazyload.lazy.functions import run_function
from lazyload.lazy.materialize import materialize, materialize_exactly
from lazyload.lazy.wrapper import Wrapper, as_view
from lazyload.runtime import torch_private

__all__ = ["AssigningData", "LazyTensor", "materialize"]

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_disabled: dict[Any, Any] = {}


def _uncompiled(function: Any) -> Any:
    """torch.compile must not trace our own code. Telling it so would import it, which is slow."""
    if torch_private.COMPILER not in sys.modules:
        return function
    if function not in _disabled:
        _disabled[function] = torch.compiler.disable(function)
    return _disabled[function]


class LazyTensor(Wrapper):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _uncompiled(run_function)(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _uncompiled(run_operator)(func, args, kwargs or {})

    def narrow(self, dim: Any, start: Any, length: Any) -> Any:
        """Serving calls this for every tensor, and `__torch_function__` costs twice as much."""
        with lock.tensors, torch_private.no_subclass_functions():
            if type(self) is LazyTensor and not self.requires_grad:
                view = operations.narrow(self._view, dim, start, length)
                if view:
                    return as_view(self, view)
        return torch.Tensor.narrow(self, dim, start, length)

    def __radd__(self, other: Any) -> Any:
        """`sum` starts with `0 + lazy`, which torch would give us as `lazy + 0`."""
        is_zero = type(other) is int and not other
        return torch.add(self, 0) if is_zero else super().__radd__(other)

    def as_subclass(self, cls: Any) -> Any:
        """torch tells no subclass of this call."""
        materialize_exactly([self])
        return self.as_subclass(cls)


def _send(lazy: LazyTensor) -> Any:
    """torch picks this by the exact type, and no other way sends a GPU's tensor to a process."""
    materialize_exactly([lazy])
    return reduce_tensor(lazy)


ForkingPickler.register(LazyTensor, _send)


class AssigningData(TorchFunctionMode):
    """Makes `param.data = lazy` work, where we run other people's loading code ourselves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and type(args[1]) is LazyTensor:
            materialize(args[1:])
        return func(*args, **(kwargs or {}))
