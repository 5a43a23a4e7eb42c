"""`tensor.data = values`, also where torch refuses it: for a meta tensor, or a DTensor."""

from __future__ import annotations

from typing import Any

import torch

from lazyload.runtime import torch_private
from lazyload.runtime.devices import CPU
from lazyload.runtime.dtensor import is_dtensor


class _Compatible(torch.Tensor):
    """Answers yes when torch asks whether another tensor may take its memory."""

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket.__name__ != torch_private.CAN_SET_DATA:
            raise NotImplementedError(
                f"lazyload did not expect {func} while it sets a tensor's data"
            )
        return True


def set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """The tensor keeps its class, attributes, hooks and `requires_grad`."""
    if is_dtensor(tensor):
        torch_private.swap_contents(tensor, values)
    elif tensor.is_meta == values.is_meta and torch_private.can_set_data(tensor, values):
        tensor.data = values
    elif _is_ordinary(tensor) and _is_ordinary(values):
        # A meta tensor is the same C++ object as a dense one, but torch's list of those omits it.
        compatible = torch_private.make_subclass(_Compatible, values)
        with torch.inference_mode():  # in other modes autograd answers before the subclass can
            tensor.data = compatible
    else:
        torch_private.swap_contents(tensor, values)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or tensor.is_cuda or tensor.device == CPU
