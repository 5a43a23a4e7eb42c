"""The commonest calls, answered before torch's dispatcher. Each gives None where it can't.

Dispatch costs several times as much, and its first use imports about 45 MiB of torch.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch

from lazyload.core.strides import restride
from lazyload.lazy import operations
from lazyload.lazy.arithmetic import CALLS, run_arithmetic
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.results import pass_as_real
from lazyload.lazy.wrapper import (
    Wrapper,
    as_detached,
    as_other_dtype,
    as_view,
    inherit_requires_grad,
)
from lazyload.runtime import devices, memory, torch_private

Tensor = torch.Tensor
_VIEWS = (
    "t transpose permute select narrow chunk split split_with_sizes unbind squeeze unsqueeze "
    "view expand"
)
_JOINS = (torch.cat, torch.stack)
_SHAPED_AS = (Tensor.view_as, Tensor.reshape_as, Tensor.expand_as)
_CASTS = {
    "half": torch.half,
    "float": torch.float,
    "double": torch.double,
    "bfloat16": torch.bfloat16,
}
_SIMPLE = (int, type(None), type(...), torch.dtype, torch.device, str, bool)
MAX_PICKS = 1024  # each is a piece


def run_fast_path(func: Any, args: Any, kwargs: Any) -> Any:
    if func in CALLS:
        return run_arithmetic(func, args, kwargs)
    lazy, *rest = args
    if not isinstance(lazy, Wrapper):
        if func in _SHAPED_AS and rest:  # the dispatcher would take the view below autograd
            return func(lazy, operations.as_meta(rest[0]._view))
        return _join(func, *args, **kwargs) if func in _JOINS and "out" not in kwargs else None
    view, fast_path = lazy._view, _FAST_PATHS.get(func)
    if fast_path is None:
        answer = _ALWAYS.get(func)
        return answer(lazy) if answer else None
    values = (*rest, *kwargs.values())
    if not _are_simple(values) or torch_private.count_dispatch_modes():
        return None
    if func is Tensor.view and len(values) == 1 and type(values[0]) is torch.dtype:
        return as_other_dtype(lazy, operations.view_as_dtype(view, values[0]))
    found = fast_path(view, *rest, **kwargs)
    if found is view:
        return lazy
    if found is None or (lazy.requires_grad and torch.is_grad_enabled()):
        return None
    if type(found) is list:
        result: Any = tuple(as_view(lazy, each, has_siblings=True) for each in found)
    else:
        result = as_view(lazy, found) if found.buffer is view.buffer else type(lazy)(found)
    return inherit_requires_grad(result) if lazy.requires_grad else result


def _join(func: Any, tensors: Any, dim: Any = 0, **others: Any) -> Any:
    if others or type(dim) is not int or torch_private.count_dispatch_modes():
        return None
    if not all(isinstance(tensor, Wrapper) and not tensor.requires_grad for tensor in tensors):
        return None
    view = operations.join([tensor._view for tensor in tensors], dim, func is torch.stack)
    if view and view.buffer.reader is not tensors[0]._view.buffer.reader:
        pass_as_real(view.buffer.reader)
    return view and type(tensors[0])(view)


def _are_simple(values: Any) -> bool:
    """Whether they hold no tensor."""
    return all(
        type(value) in _SIMPLE
        or (isinstance(value, (tuple, list)) and _are_simple(value))
        or (type(value) is slice and _are_simple((value.start, value.stop, value.step)))
        for value in values
    )


def _view(func: Any, view: View, *args: Any, **kwargs: Any) -> Any:
    source = operations.as_meta(view)
    result = func(source, *args, **kwargs)
    if result is source:  # as from `flatten` on a vector
        return view
    if isinstance(result, Tensor):
        return operations.view_like(view.buffer, result)
    return [operations.view_like(view.buffer, meta) for meta in result]


def _index(view: View, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    is_basic = not any(isinstance(part, (tuple, list, bool)) for part in parts)
    return _view(Tensor.__getitem__, view, index) if is_basic else _pick(view, parts)


def _pick(view: View, parts: tuple[Any, ...]) -> View | None:
    """Slices, and one list of indexes. Only for a contiguous tensor is the result known to be."""
    lists = [(axis, part) for axis, part in enumerate(parts) if type(part) is not slice]
    (axis, picks), meta = lists[0], operations.as_meta(view)
    if len(lists) > 1 or type(picks) is not list or not 0 < len(picks) <= MAX_PICKS:
        return None
    if len(parts) > meta.dim() or not meta.is_contiguous():
        return None
    length = meta.shape[axis]
    if not all(type(pick) is int and -length <= pick < length for pick in picks):
        return None
    rest = _view(Tensor.__getitem__, view, (*parts[:axis], slice(None), *parts[axis + 1 :]))
    rows: Any = [operations.narrow(rest, axis, pick % length, 1) for pick in picks]
    pass_as_real(view.buffer.reader)
    return operations.join(rows, axis, False)


def _to(view: View, *args: Any, **kwargs: Any) -> View | None:
    if kwargs.keys() - {"device", "dtype", "non_blocking"} or len(args) > 2:
        return None
    if any(type(arg) is bool for arg in args):
        return None
    device, dtype, _, _ = torch_private.parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return None
    buffer = view.buffer
    device, dtype = devices.resolve_device(device or buffer.device), dtype or buffer.dtype
    if (device, dtype) == (buffer.device, buffer.dtype):
        return view
    shape, strides, _ = view.geometry
    if any(length > 1 and not stride for length, stride in zip(shape, strides)):
        return None  # only torch knows which strides it would give the copy
    return operations.copy(view, operations.like(view, dtype), device)


def _contiguous(view: View) -> View | None:
    if operations.as_meta(view).is_contiguous():
        return view
    buffer = view.buffer
    like = torch.empty(view.geometry.shape, dtype=buffer.dtype, device="meta")
    return operations.copy(view, like, buffer.device)


def _clone(view: View, **settings: Any) -> View | None:
    buffer = view.buffer
    if settings or not operations.is_dense(view.geometry):
        return None
    return operations.copy(view, operations.like(view, buffer.dtype), buffer.device)


def _new_zeros(view: View, *args: Any, **kwargs: Any) -> View | None:
    buffer, zeros = view.buffer, view.buffer.reader.zeros
    if zeros is None or kwargs:
        return None
    like = operations.as_meta(view).new_zeros(*args)
    source = restride(
        zeros._replace(dtype=buffer.source.dtype), (*like.shape,), [0] * like.dim(), 0
    )
    return operations.view_like(
        Buffer(buffer.reader, buffer.name, source, buffer.dtype, buffer.device), like
    )


def _reshape(func: Any, view: View, *args: Any, **kwargs: Any) -> Any:
    source = operations.as_meta(view)
    result = func(source, *args, **kwargs)
    if result is source:
        return view
    is_view = memory.storage_id(result) == memory.storage_id(source)
    found = view if is_view else _contiguous(view)
    return found and operations.view_like(found.buffer, result)


_FAST_PATHS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(owner, name): partial(_view, getattr(owner, name))
        for name in _VIEWS.split()
        for owner in (Tensor, torch)
        if hasattr(owner, name)
    },
    **{func: partial(_reshape, func) for func in (Tensor.reshape, Tensor.flatten)},
    **{getattr(Tensor, name): partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    Tensor.T.__get__: partial(_view, lambda meta: meta.T),  # type: ignore[attr-defined]
    Tensor.__getitem__: _index,
    Tensor.to: _to,
    Tensor.contiguous: _contiguous,
    Tensor.clone: _clone,
    Tensor.new_zeros: _new_zeros,
}
# These hold for a tensor that requires gradients too.
_ALWAYS: dict[Any, Callable[[Wrapper], Any]] = {
    Tensor.device.__get__: lambda lazy: lazy._view.buffer.device,
    Tensor.data.__get__: lambda lazy: as_detached(lazy, lazy._view, False),  # type: ignore[attr-defined]
    torch_private.is_view: lambda lazy: lazy._lineage.base is not None,
    torch_private.get_base: lambda lazy: lazy._lineage.base,
    Tensor.detach: lambda lazy: as_detached(lazy, lazy._view),
    torch.detach: lambda lazy: as_detached(lazy, lazy._view),
}
