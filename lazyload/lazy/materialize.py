"""Turns lazy tensors into ordinary ones, in place."""

from __future__ import annotations

from typing import Iterable

import torch

from lazyload.lazy.buffer import make_real
from lazyload.lazy.wrapper import Wrapper
from lazyload.runtime import torch_private

Tensor = torch.Tensor


def materialize(tensors: Iterable[torch.Tensor]) -> None:
    """Reads these, and makes each an ordinary tensor in place. A slice gets memory of its own."""
    lazies = list({id(t): t for t in tensors if isinstance(t, Wrapper)}.values())
    make_real([lazy._view.buffer for lazy in lazies if lazy._view.covers_buffer])
    for lazy in lazies:
        with torch_private.no_subclass_functions(), torch.inference_mode(False):
            real = lazy._view.read()
            shell = torch_private.make_subclass(
                torch.nn.Parameter if lazy._is_param else Tensor, real, lazy.requires_grad
            )
            shell.grad = lazy.grad if lazy.is_leaf else None
        Wrapper.owned.pop(id(lazy), None)
        lazy.__dict__.pop("_is_param", None)
        shell.__dict__["_view"] = lazy.__dict__.pop("_view")  # its views keep the shell alive
        torch_private.swap_tensor_impl(lazy, shell)
        lazy.__class__, shell.__class__ = shell.__class__, lazy.__class__  # type: ignore[assignment]
