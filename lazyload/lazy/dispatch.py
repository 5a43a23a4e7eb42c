"""The operators that reach torch's dispatcher, below autograd."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Callable, Sequence

import torch

from lazyload.core.text import log
from lazyload.lazy import lock, operations
from lazyload.lazy.buffer import make_real
from lazyload.lazy.copying import fill
from lazyload.lazy.wrapper import (
    Wrapper,
    as_detached,
    as_other_dtype,
    as_view,
    inherit_requires_grad,
    lazies_among,
)
from lazyload.runtime import devices, memory, torch_private

Tensor, aten = torch.Tensor, torch.ops.aten


def run_operator(func: Any, args: Any, kwargs: Any) -> Any:
    """`__torch_function__` must not run from here, since autograd would not see its views."""
    with lock.tensors, torch_private.no_subclass_functions():
        if func is torch.ops.prim.device.default:
            return args[0]._view.buffer.device if isinstance(args[0], Wrapper) else args[0].device
        # Under inference_mode, such as narrow and to arrive whole.
        if func not in _HANDLERS and _is_composite(func):
            composite = torch_private.DispatchKey.CompositeImplicitAutograd
            return inherit_requires_grad(torch_private.run_kernel(func)(composite, *args, **kwargs))
        handler = _HANDLERS.get(func) or (_take_view if func.is_view else None)
        result = handler(func, args, kwargs) if handler else None
        return _with_real_tensors(func, args, kwargs) if result is None else result


@lru_cache(maxsize=None)
def _is_composite(func: Any) -> bool:
    """Whether eager torch runs it as other operators."""
    has = partial(torch_private.has_kernel, func.name())
    return func.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def _copy_into(func: Any, args: Any, kwargs: Any) -> Any:
    target, source = args[:2]
    is_simple = isinstance(source, Wrapper) and not isinstance(target, Wrapper)
    return target if is_simple and fill(target, source._view) else None


def _take_view(func: Any, args: Any, kwargs: Any) -> Any:
    lazy = args[0]
    if not isinstance(lazy, Wrapper):
        return None
    if func is aten.view.dtype:
        return as_other_dtype(lazy, operations.view_as_dtype(lazy._view, args[1]))
    result = func(operations.as_meta(lazy._view), *args[1:], **kwargs)
    is_list = isinstance(result, (list, tuple))
    metas = result if is_list else [result]
    views = [view for meta in metas if (view := operations.view_like(lazy._view.buffer, meta))]
    if len(views) < len(metas):
        return None
    if func is aten.detach.default:
        return as_detached(lazy, views[0])
    if func.is_view:
        aliases = [as_view(lazy, view, is_list) for view in views]
    else:
        aliases = [as_detached(lazy, view, shares_counter=False) for view in views]
    return aliases if is_list else aliases[0]


def _make_copy(func: Any, args: Any, kwargs: Any) -> Any:
    lazy, is_strided = args[0], kwargs.get("layout") in (None, torch.strided)
    if not isinstance(lazy, Wrapper) or kwargs.get("pin_memory") or not is_strided:
        return None
    device = kwargs.get("device") or lazy._view.buffer.device
    settings = {key: kwargs.get(key) for key in ("dtype", "memory_format")}
    like = memory.empty_like(operations.as_meta(lazy._view), **settings)
    is_preserved = settings["memory_format"] in (None, torch.preserve_format)
    if is_preserved and operations.is_dense(lazy._view.geometry):
        like = operations.like(lazy._view, like.dtype)
    if device.type == "meta":
        return like
    view = operations.copy(lazy._view, like, devices.resolve_device(device))
    return view and type(lazy)(view)


def _join(func: Any, args: Any, kwargs: Any) -> Any:
    tensors, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if not all(isinstance(tensor, Wrapper) for tensor in tensors):
        return None
    view = operations.join([tensor._view for tensor in tensors], axis, func is aten.stack.default)
    return view and type(tensors[0])(view)


def _make_new(func: Any, args: Any, kwargs: Any) -> Any:
    if not isinstance(args[0], Wrapper):
        return None
    view = args[0]._view
    device = kwargs.get("device") or view.buffer.device
    return func(operations.as_meta(view), *args[1:], **{**kwargs, "device": device})


def _with_real_tensors(func: Any, args: Any, kwargs: Any) -> Any:
    """Slower, but never wrong. What is written or viewed stays in memory, for its other views."""
    lazies = lazies_among((args, kwargs))
    if lazies and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} can't take a lazy tensor. Give it `tensor + 0`, a real one.")
    schema = torch_private.schema_of(func).arguments
    given = {**{argument.name: value for argument, value in zip(schema, args)}, **kwargs}
    aliased = lazies_among([given.get(argument.name) for argument in schema if argument.alias_info])
    if func.namespace != "aten":  # c10d, for one, writes to arguments that it does not mark
        aliased = lazies
    views = {id(lazy): lazy._view for lazy in lazies}
    staying = [lazy._view.buffer for lazy in aliased]
    for key, (buffer, geometry) in views.items():
        if buffer.real is None:
            buffer.reader.unknown_operations += 1
            log.debug("%s reads a lazy tensor of shape %s", func, geometry.shape)
            if buffer.count_read(geometry) or key in Wrapper.owned:  # it will be used again
                staying.append(buffer)
            if views[key].covers_buffer:
                buffer.reader.before_whole_read(buffer.owner)
    make_real(staying)
    with torch.inference_mode(False):
        real = {key: view.read() for key, view in views.items()}
    args, kwargs = torch_private.tree_map_only(Wrapper, lambda t: real[id(t)], (args, kwargs))
    result = func(*args, **kwargs)
    if any(real[id(lazy)].shape != lazy._view.geometry.shape for lazy in aliased):
        raise RuntimeError(f"{func} can't resize a lazy tensor. Give it one of the right shape.")
    originals = {id(real[id(lazy)]): lazy for lazy in aliased}
    return torch_private.tree_map_only(Tensor, lambda t: originals.get(id(t), t), result)


_HANDLERS: dict[Any, Callable[[Any, Sequence[Any], Any], Any]] = {
    aten.copy_.default: _copy_into,
    torch_private.unsafe_view: _take_view,
    aten.unsafe_split.Tensor: _take_view,
    aten.unsafe_split_with_sizes.default: _take_view,
    aten.detach_.default: lambda func, args, kwargs: args[0],
    torch_private.to_copy: _make_copy,
    aten.clone.default: _make_copy,
    aten.cat.default: _join,
    aten.stack.default: _join,
    **{
        getattr(aten, form.format(kind)).default: _make_new
        for kind in ("empty", "zeros", "ones", "full")
        for form in ("{}_like", "new_{}")
    },
}
