"""`target.copy_(lazy)`: the engine reads straight into the target."""

from __future__ import annotations

from typing import Any

import torch

from lazyload.lazy import operations
from lazyload.lazy.buffer import View
from lazyload.lazy.wrapper import Wrapper
from lazyload.runtime import memory, torch_private
from lazyload.runtime.dtensor import is_dtensor, local_boxes, local_tensor


def copy_at_once(target: Any, source: Any) -> bool:
    """For a copy that nothing else needs to see. It takes no lock, so others need not wait."""
    view = vars(source).get("_view") if isinstance(source, Wrapper) else None
    if view is None or isinstance(target, Wrapper):
        return False
    if torch_private.count_dispatch_modes():  # vLLM counts what is copied, in such a mode
        return False
    if torch.is_grad_enabled() and (target.requires_grad or source.requires_grad):
        return False
    is_inference = target.is_inference()
    if (is_inference and not torch.is_inference_mode_enabled()) or not fill(target, view):
        return False
    if not is_inference:
        torch.autograd.graph.increment_version(target)
    return True


def fill(target: torch.Tensor, view: View) -> bool:
    """False if only torch can write to this target."""
    if memory.is_wrapper(target):
        return is_dtensor(target) and _fill_shard(target, view)
    if target.is_meta:
        return True
    if not memory.is_writable(target):
        return False
    operations.expand(view, target.shape).copy_to(target)
    return True


def _fill_shard(target: torch.Tensor, view: View) -> bool:
    whole = operations.as_meta(operations.expand(view, tuple(target.shape)))
    with torch.no_grad():
        for box, place in local_boxes(target):
            part, local = operations.view_like(view.buffer, whole[box]), local_tensor(target)[place]
            assert part is not None
            if not fill(local, part):
                local.copy_(part.read())
    return True
