"""The calls that are seen above autograd, through `__torch_function__`.

Whatever writes to a lazy tensor, takes its memory or records it in a graph gets real tensors.
"""

from __future__ import annotations

from typing import Any

import torch

from lazyload.lazy import lock
from lazyload.lazy.buffer import make_real
from lazyload.lazy.copying import copy_at_once
from lazyload.lazy.fast_paths import run_fast_path
from lazyload.lazy.materialize import materialize_exactly
from lazyload.lazy.wrapper import Wrapper, lazies_among
from lazyload.runtime import memory, torch_private


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPY = torch.Tensor.copy_
# These need neither values nor a graph.
_DESCRIBE = _names(
    "__dir__ __get__ __hash__ __len__ dim dim_order element_size get_device has_names is_complex "
    "is_conj is_contiguous is_floating_point is_inference is_neg is_pinned is_same_size is_signed "
    "ndimension nelement numel size storage_offset stride empty_like full_like ones_like "
    "zeros_like new_empty new_full new_ones new_zeros"
)
_COMMONEST = frozenset(  # of those; naming them would double their cost
    [getattr(torch.Tensor, name) for name in _names("dim element_size numel size stride")]
    + [getattr(torch.Tensor, name).__get__ for name in _names("dtype ndim requires_grad shape")]
)
_VIEW_PROPERTIES = _names("T mT H mH real imag")
_COMPLEX_VIEWS = _names("view_as_real conj adjoint H mH real imag")
_UNDISPATCHED = _names("new new_tensor tolist __format__")
# `torch.tensor([lazy, ...])` asks for these with the dispatcher's Python key turned off.
_NUMBERS = _names("__bool__ __complex__ __float__ __index__ __int__")
# These take the memory, copy the object, or leave something with autograd.
_NEED_REAL = _names(
    "__array__ __deepcopy__ __dlpack__ __reduce_ex__ __set__ __setstate__ _typed_storage "
    "const_data_ptr data_ptr is_set_to is_shared map_ map2_ numpy register_hook "
    "register_post_accumulate_grad_hook retain_grad set_ storage untyped_storage view_as_complex"
)
# These write to their running statistics, and their schemas don't say so.
_NORMS = _names("batch_norm batch_norm_update_stats instance_norm native_batch_norm")
_WRITE = _names(
    "__setitem__ __iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ "
    "__ipow__ __irshift__ __isub__ __itruediv__ __ixor__"
)


def run_function(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    with torch_private.no_subclass_functions():
        if func is _COPY and len(args) > 1 and copy_at_once(*args[:2]):
            return args[0]
        if func in _COMMONEST:
            return func(*args, **kwargs)
        with lock.tensors:
            result = run_fast_path(func, args, kwargs) if args else None
            if result is not None:
                return result
            name = _name_of(func)
            if name in _DESCRIBE:
                return func(*args, **kwargs)
            if (name in _UNDISPATCHED or name in _NUMBERS) and isinstance(args[0], Wrapper):
                return getattr(_stand_in(name, args[0]), name)(*args[1:], **kwargs)
            materialize_exactly(_to_materialize(func, name, types, args, kwargs))
        if lazies_among((args, kwargs)):
            return func(*args, **kwargs)
    if name in ("__deepcopy__", "__reduce_ex__"):  # a Parameter has its own
        return getattr(args[0], name)(*args[1:], **kwargs)
    return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    """A property that acts as a method does is named as that method."""
    name: str = getattr(func, "__name__", "")
    attribute: str = (
        getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else ""
    )
    if attribute in _VIEW_PROPERTIES:
        return attribute
    return "requires_grad_" if (attribute, name) == ("requires_grad", "__set__") else name


def _stand_in(name: str, lazy: Wrapper) -> torch.Tensor:
    """For the methods that torch's dispatcher does not see, and that leave their tensor alone."""
    buffer = lazy._view.buffer
    if name.startswith("new"):
        return memory.empty((0,), buffer.dtype, buffer.device)
    if name in _NUMBERS and buffer.count_read(lazy._view.geometry):
        make_real([buffer])
    return lazy._view.read()


def _to_materialize(func: Any, name: str, types: Any, args: Any, kwargs: Any) -> list[Wrapper]:
    leaves = torch_private.tree_leaves((args, kwargs))
    lazies = [leaf for leaf in leaves if isinstance(leaf, Wrapper)]
    if name == "requires_grad_":
        flag = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        return [lazy for lazy in lazies if _changes_graph(lazy, flag)]
    is_recorded = torch.is_grad_enabled() and any(
        isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves
    )
    is_write = name in _WRITE or (name.endswith("_") and not name.endswith("__"))
    # In that mode, a call such as `real.view_as(lazy)` would take its view below autograd.
    may_view_real = (
        torch.is_inference_mode_enabled()
        and not is_write
        and any(
            getattr(leaf, "requires_grad", False) and not isinstance(leaf, Wrapper)
            for leaf in leaves
        )
    )
    if (
        is_recorded
        or may_view_real
        or name in _NEED_REAL
        or name in _NORMS
        or name.startswith("linalg_")  # some take another algorithm for any subclass
        or (name == "module_load" and kwargs.get("assign"))  # the result is swapped into a module
        or (name in _COMPLEX_VIEWS and any(lazy.is_complex() for lazy in lazies))
        or (not is_write and any(map(_is_autocast, lazies)))
        or (len(types) > 1 and not is_write)  # another subclass must see the call too
        or (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    ):
        return lazies
    written = [kwargs.get("out")]
    if is_write or kwargs.get("inplace"):
        written.append(args[0] if args else kwargs)
    return lazies_among(written) + [lazy for lazy in lazies if lazy._view.buffer.real is not None]


def _is_autocast(lazy: Wrapper) -> bool:
    """autocast would pass over it, as over any meta tensor."""
    return torch.is_autocast_enabled(lazy._view.buffer.device.type)


def _changes_graph(lazy: Wrapper, requires_grad: bool) -> bool:
    """A view and its base share what autograd knows of them, and a view can become a leaf."""
    if lazy._lineage.base is not None:
        return requires_grad or lazy.requires_grad
    return lazy._has_views and requires_grad != lazy.requires_grad
