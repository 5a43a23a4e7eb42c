"""`target.copy_(lazy)`: the engine reads straight into the target."""

from __future__ import annotations

from typing import Any

import torch

from lazyload.lazy import operations
from lazyload.lazy.wrapper import Wrapper
from lazyload.runtime import memory, torch_private
from lazyload.runtime.dtensor import is_dtensor, local_boxes, local_tensor


def copy_at_once(target: Any, source: Any) -> bool:
    """For a copy that nothing else needs to see."""
    if not isinstance(source, Wrapper) or isinstance(target, Wrapper):
        return False
    if torch_private.count_dispatch_modes():  # vLLM counts what is copied, in such a mode
        return False
    if torch.is_grad_enabled() and (target.requires_grad or source.requires_grad):
        return False
    is_inference = target.is_inference()
    if (is_inference and not torch.is_inference_mode_enabled()) or not fill(target, source):
        return False
    if not is_inference:
        torch.autograd.graph.increment_version(target)
    return True


def fill(target: torch.Tensor, source: Wrapper) -> bool:
    view = source._view
    if memory.is_wrapper(target):
        if not is_dtensor(target):
            return False
        whole = type(source)(operations.expand(view, tuple(target.shape)))
        with torch.no_grad():
            for box, place in local_boxes(target):
                local_tensor(target)[place].copy_(whole[box])
        return True
    if target.is_meta:
        return True
    if not memory.is_writable(target):
        return False
    if not view.copy_run_to(target):
        operations.expand(view, tuple(target.shape)).copy_to(target)
    return True
