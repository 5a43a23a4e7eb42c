"""Turns lazy tensors into ordinary ones, in place, together with their aliases."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, Iterable, Sequence

import torch

from lazyload.lazy import lock
from lazyload.lazy.buffer import Buffer, make_real
from lazyload.lazy.slices import separate_slices
from lazyload.lazy.wrapper import DETACHED, Wrapper, live_tensors
from lazyload.runtime import torch_private


def materialize(tensors: Iterable[torch.Tensor]) -> None:
    """For tensors that will be kept. A slice may get memory of its own, with its aliases."""
    with lock.tensors:
        lazies = [tensor for tensor in tensors if isinstance(tensor, Wrapper)]
        for buffer, wanted in _by_buffer(lazies).items():
            if buffer.real is None and buffer.reader.separates_slices:
                separate_slices(buffer, wanted)
        materialize_exactly(lazies)


def materialize_exactly(tensors: Iterable[torch.Tensor]) -> None:
    """Reads the whole of their buffers. Nothing then tells the tensors on those from eager ones."""
    with lock.tensors, torch_private.no_subclass_functions(), torch.inference_mode(False):
        groups = _by_buffer(tensor for tensor in tensors if isinstance(tensor, Wrapper))
        make_real(list(groups))
        for buffer, given in groups.items():
            lazies = {id(lazy): lazy for lazy in (*given, *live_tensors(buffer))}
            _replace(list(lazies.values()), buffer.read())


def _by_buffer(lazies: Iterable[Wrapper]) -> dict[Buffer, list[Wrapper]]:
    groups = defaultdict(list)
    for lazy in lazies:
        groups[lazy._view.buffer.owner].append(lazy)
    return groups


def _replace(lazies: Sequence[Wrapper], memory: torch.Tensor) -> None:
    """Each object stays, and gets a real tensor's content and class."""
    counters: dict[object, torch.Tensor] = defaultdict(lambda: memory.data)
    present, trainable = set(map(id, lazies)), []
    for lazy in sorted(lazies, key=lambda lazy: lazy._lineage.base is not None):
        (buffer, geometry), (_, counter, base, creation) = lazy._view, lazy._lineage
        is_view = id(base) in present and lazy.is_leaf
        if counter is None:
            with torch.inference_mode():
                real = memory.new_empty(0, dtype=buffer.dtype).set_(memory.untyped_storage())
                real = real.as_strided(*geometry)
            real = real.detach() if creation == DETACHED else real
        elif base is not None and is_view:
            real = base.as_strided(*geometry)
            torch_private.set_creation_meta(real, getattr(torch_private.CreationMeta, creation))
        else:
            real = counters[counter][:0].view(buffer.dtype).as_strided(*geometry).detach()
        old = _swap(lazy, real)
        if not old.is_leaf:
            torch_private.swap_tensor_impl(lazy, _Continue.apply(old, [lazy]))  # type: ignore[no-untyped-call]
        elif old.requires_grad and base is None:  # a view takes that from its base
            trainable.append((lazy, old))
    for real, old in trainable:
        with torch.inference_mode(real.is_inference()):
            real.requires_grad_().grad, old.grad = old.grad, None  # or both would add to it
        # A custom autograd function may have put the old one into a graph, unseen by us.
        if not real.is_inference():
            old.register_hook(partial(torch.autograd.backward, real))


def _swap(lazy: Wrapper, real: Any) -> Any:
    """Returns the old content, which torch may still refer to, as another lazy tensor."""
    kind = torch.nn.Parameter if lazy._is_param else torch.Tensor
    Wrapper.owned.pop(id(lazy), None)
    lazy._view.buffer.tensors.pop(id(lazy), None)
    for name in ("_view", "_lineage", "_has_views", "_is_param"):
        vars(real)[name] = vars(lazy).pop(name, False)
    torch_private.swap_tensor_impl(lazy, real)
    lazy.__class__, real.__class__ = kind, type(lazy)  # type: ignore[assignment]
    return real


class _Continue(torch.autograd.Function):
    """Gives real values the history of a lazy tensor that a custom function returned."""

    @staticmethod
    def forward(context: Any, lazy: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        return values[0].detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
