"""The calls that are seen above autograd, through `__torch_function__`."""

from __future__ import annotations

from typing import Any

import torch

from lazyload.lazy.buffer import View, make_real
from lazyload.lazy.copying import copy_at_once
from lazyload.lazy.dispatch import join
from lazyload.lazy.fast_paths import FAST_PATHS, are_simple
from lazyload.lazy.materialize import materialize
from lazyload.lazy.wrapper import Wrapper, wrap
from lazyload.runtime import memory, torch_private

Tensor, aten = torch.Tensor, torch.ops.aten
_COPY, SET_DATA = Tensor.copy_, Tensor.data.__set__  # type: ignore[attr-defined]
_GET_DEVICE = Tensor.device.__get__
_JOINS = {torch.cat: aten.cat.default, torch.stack: aten.stack.default}
# These hand out the memory itself, or change a tensor's shape in place.
_NEED_MEMORY = frozenset(
    [
        "numpy",
        "data_ptr",
        "const_data_ptr",
        "untyped_storage",
        "storage",
        "_typed_storage",
        "__array__",
        "__dlpack__",
        "__reduce_ex__",
        "__deepcopy__",
        "is_set_to",
    ]
)
_RESHAPE_IN_PLACE = frozenset(
    [
        "t_",
        "transpose_",
        "swapaxes_",
        "swapdims_",
        "squeeze_",
        "unsqueeze_",
        "as_strided_",
        "resize_",
        "resize_as_",
        "set_",
        "share_memory_",
        "apply_",
        "map_",
        "map2_",
    ]
)
_DESCRIBE = frozenset(("__get__", "size", "dim", "numel", "is_floating_point", "requires_grad_"))
_NEED_VALUES = frozenset(("tolist", "__format__"))


def run_function(func: Any, args: Any, kwargs: Any) -> Any:
    with torch_private.no_subclass_functions():
        if func is _COPY and len(args) > 1 and copy_at_once(*args[:2]):
            return args[0]
        result = _fast_path(func, args, kwargs) if args else None
        if result is not None:
            return result
        return _call(func, args, kwargs)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    """Gives real tensors to the calls for which torch's dispatcher would come too late."""
    name = getattr(func, "__name__", "")
    if name in _DESCRIBE:
        return func(*args, **kwargs)
    lazies = [
        leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, Wrapper)
    ]
    if func == SET_DATA:
        materialize(lazies)
    elif name in _RESHAPE_IN_PLACE or (getattr(func, "__module__", None) or "").startswith(
        "torch.distributed"
    ):
        make_real([lazy._view.buffer for lazy in lazies])
        materialize(lazies)
    elif name in ("__deepcopy__", "__reduce_ex__") and args[0]._is_param:
        materialize(lazies)
        return getattr(args[0], name)(*args[1:])
    elif name in ("new", "new_tensor") and isinstance(args[0], Wrapper):
        buffer = args[0]._view.buffer
        return getattr(memory.empty((0,), buffer.dtype, buffer.device), name)(*args[1:], **kwargs)
    elif name in _NEED_MEMORY or name in _NEED_VALUES:
        real = View.real if name in _NEED_MEMORY else View.read
        args = [real(arg._view) if isinstance(arg, Wrapper) else arg for arg in args]
    elif torch.is_grad_enabled():  # autograd must not record what is going to be replaced
        materialize(lazy for lazy in lazies if lazy._is_param and lazy.requires_grad)
    return func(*args, **kwargs)


def _fast_path(func: Any, args: Any, kwargs: Any) -> Any:
    lazy, *rest = args
    if func in _JOINS and are_simple((*rest, *kwargs.values())):
        is_plain = kwargs.keys() <= {"dim"} and not any(tensor.requires_grad for tensor in lazy)
        return join(_JOINS[func], args, kwargs) if is_plain else None
    if not isinstance(lazy, Wrapper):
        return None
    if func == _GET_DEVICE:
        return lazy._view.buffer.device
    fast_path = FAST_PATHS.get(func)
    if fast_path is None or lazy.requires_grad or id(lazy) in Wrapper.owned:
        return None
    if not are_simple((*rest, *kwargs.values())) or torch_private.count_dispatch_modes():
        return None
    found = fast_path(lazy._view, *rest, **kwargs)
    if type(found) is list:
        return tuple(wrap(type(lazy), view, lazy) for view in found)
    if found is None or found is lazy._view:
        return found and lazy
    return wrap(type(lazy), found, lazy) if found.buffer is lazy._view.buffer else type(lazy)(found)
