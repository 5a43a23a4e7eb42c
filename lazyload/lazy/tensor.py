"""The tensor subclass, and the two ways in which torch hands it a call."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lazyload.lazy import operations
from lazyload.lazy.dispatch import run_operator
from lazyload.lazy.functions import SET_DATA, run_function
from lazyload.lazy.materialize import materialize
from lazyload.lazy.wrapper import Wrapper
from lazyload.runtime import torch_private

__all__ = ["AssigningData", "LazyTensor", "materialize"]


class LazyTensor(Wrapper):
    def narrow(self, dim: Any, start: Any, length: Any) -> Any:
        """Dispatch would cost several times as much."""
        view = None if id(self) in self.owned else operations.narrow(self._view, dim, start, length)
        with torch_private.no_subclass_functions():
            if view and not self.requires_grad:
                return LazyTensor(view)
            return torch.Tensor.narrow(self, dim, start, length)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_operator(func, args, kwargs or {})


class AssigningData(TorchFunctionMode):
    """Makes `param.data = lazy` work, where we run other people's loading code ourselves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == SET_DATA and type(args[1]) is LazyTensor:
            materialize(args[1:])
        return func(*args, **(kwargs or {}))
