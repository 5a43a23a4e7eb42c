"""The tensor subclass. It is a meta tensor that reports another device, so that torch refuses to
take its memory for another tensor's, as `param.data = lazy` would."""

from __future__ import annotations

import weakref
from typing import Any, Callable, ClassVar, Iterable, Sequence

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lazyload.core.text import log
from lazyload.lazy import operations
from lazyload.lazy.buffer import View, keep_all
from lazyload.lazy.shortcuts import SHORTCUTS, are_simple
from lazyload.runtime import devices, memory
from lazyload.runtime.dtensor import is_dtensor, local_boxes, local_tensor

Tensor, aten = torch.Tensor, torch.ops.aten
_plainly = torch._C.DisableTorchFunctionSubclass
_META = torch.device("meta")
_COPY, _SET_DATA = Tensor.copy_, Tensor.data.__set__  # type: ignore[attr-defined]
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


class LazyTensor(torch.Tensor):
    _view: View
    # By id, those that a module holds, or that were made parameters.
    held: ClassVar[weakref.WeakValueDictionary[int, LazyTensor]] = weakref.WeakValueDictionary()

    @staticmethod
    def __new__(cls: Any, view: View) -> Any:
        shape, strides, offset = view.geometry
        tensor = Tensor._make_wrapper_subclass(
            cls,
            shape,
            strides,
            offset,
            None,
            view.buffer.dtype,
            torch.strided,
            _META,
            dispatch_device=True,
        )
        tensor._view = view
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # for extensions that bypass dispatch
        return tensor

    def __init__(self, view: View) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        buffer, (shape, _, _) = self._view
        return f"LazyTensor(shape={list(shape)}, dtype={buffer.dtype}, device='{buffer.device}')"

    @property
    def _is_param(self) -> bool:
        return bool(self.__dict__.get("_is_param"))

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.__dict__["_is_param"] = value
        self.held[id(self)] = self

    def narrow(self, dim: Any, start: Any, length: Any) -> Any:
        """Dispatch would cost several times as much."""
        view = None if id(self) in self.held else operations.narrow(self._view, dim, start, length)
        with _plainly():
            if view and not self.requires_grad:
                return LazyTensor(view)
            return Tensor.narrow(self, dim, start, length)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _plainly():
            if func is _COPY and len(args) > 1 and _copy_at_once(*args[:2]):
                return args[0]
            result = _shortcut(func, args, kwargs or {}) if args else None
            if result is not None:
                return result
            return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0]._view.buffer.device
        kwargs = kwargs or {}
        if func._can_decompose():  # under inference_mode, such as narrow and to arrive whole
            return func.decompose(*args, **kwargs)
        handler = _HANDLERS.get(func) or (_take_view if func.is_view else None)
        result = handler(func, args, kwargs) if handler else None
        return _with_real_tensors(func, args, kwargs) if result is None else result


class AssigningData(TorchFunctionMode):
    """Makes `param.data = lazy` work, where we run other people's loading code ourselves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and type(args[1]) is LazyTensor:
            materialize(args[1:])
        return func(*args, **(kwargs or {}))


def materialize(tensors: Iterable[torch.Tensor]) -> None:
    """Reads these, and makes each an ordinary tensor in place. A slice gets memory of its own."""
    lazies = list({id(t): t for t in tensors if type(t) is LazyTensor}.values())
    keep_all([lazy._view.buffer for lazy in lazies if lazy._view.covers_buffer])
    for lazy in lazies:
        with _plainly(), torch.inference_mode(False):
            real = lazy._view.read()
            shell = Tensor._make_subclass(
                torch.nn.Parameter if lazy._is_param else Tensor, real, lazy.requires_grad
            )
            shell.grad = lazy.grad if lazy.is_leaf else None
        LazyTensor.held.pop(id(lazy), None)
        lazy.__dict__.pop("_is_param", None)
        shell.__dict__["_view"] = lazy.__dict__.pop("_view")  # its views keep the shell alive
        torch._C._swap_tensor_impl(lazy, shell)
        lazy.__class__, shell.__class__ = shell.__class__, lazy.__class__  # type: ignore[assignment]


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    """Gives real tensors to the calls for which torch's dispatcher would come too late."""
    name = getattr(func, "__name__", "")
    if name in _DESCRIBE:
        return func(*args, **kwargs)
    lazies = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is LazyTensor]
    if func == _SET_DATA:
        materialize(lazies)
    elif name in _RESHAPE_IN_PLACE or (getattr(func, "__module__", None) or "").startswith(
        "torch.distributed"
    ):
        keep_all([lazy._view.buffer for lazy in lazies])
        materialize(lazies)
    elif name in ("__deepcopy__", "__reduce_ex__") and args[0]._is_param:
        materialize(lazies)
        return getattr(args[0], name)(*args[1:])
    elif name in ("new", "new_tensor") and type(args[0]) is LazyTensor:
        buffer = args[0]._view.buffer
        return getattr(memory.empty((0,), buffer.dtype, buffer.device), name)(*args[1:], **kwargs)
    elif name in _NEED_MEMORY or name in _NEED_VALUES:
        real = View.keep if name in _NEED_MEMORY else View.read
        args = [real(arg._view) if type(arg) is LazyTensor else arg for arg in args]
    elif torch.is_grad_enabled():  # autograd must not record what is going to be replaced
        materialize(lazy for lazy in lazies if lazy._is_param and lazy.requires_grad)
    return func(*args, **kwargs)


def _shortcut(func: Any, args: Any, kwargs: Any) -> Any:
    lazy, *rest = args
    if func in _JOINS and are_simple((*rest, *kwargs.values())):
        is_plain = kwargs.keys() <= {"dim"} and not any(tensor.requires_grad for tensor in lazy)
        return _join(_JOINS[func], args, kwargs) if is_plain else None
    if type(lazy) is not LazyTensor:
        return None
    if func == _GET_DEVICE:
        return lazy._view.buffer.device
    shortcut = SHORTCUTS.get(func)
    if shortcut is None or lazy.requires_grad or id(lazy) in LazyTensor.held:
        return None
    if not are_simple((*rest, *kwargs.values())) or torch._C._len_torch_dispatch_stack():
        return None
    found = shortcut(lazy._view, *rest, **kwargs)
    if type(found) is list:
        return tuple(_wrap(view, lazy) for view in found)
    if found is None or found is lazy._view:
        return found and lazy
    return _wrap(found, lazy) if found.buffer is lazy._view.buffer else LazyTensor(found)


def _copy_at_once(target: Any, source: Any) -> bool:
    """For a copy that nothing else needs to see."""
    if type(source) is not LazyTensor or type(target) is LazyTensor:
        return False
    if torch._C._len_torch_dispatch_stack():  # vLLM counts what is copied, in such a mode
        return False
    if torch.is_grad_enabled() and (target.requires_grad or source.requires_grad):
        return False
    is_inference = target.is_inference()
    if (is_inference and not torch.is_inference_mode_enabled()) or not _fill(target, source._view):
        return False
    if not is_inference:
        torch.autograd.graph.increment_version(target)
    return True


def _fill(target: torch.Tensor, view: View) -> bool:
    if memory.is_wrapper(target):
        if not is_dtensor(target):
            return False
        whole = LazyTensor(operations.expand(view, tuple(target.shape)))
        with torch.no_grad():
            for box, place in local_boxes(target):
                local_tensor(target)[place].copy_(whole[box])
        return True
    if target.is_meta:
        return True
    if not memory.is_writable(target):
        return False
    operations.expand(view, target.shape).copy_to(target)
    return True


def _copy_into(func: Any, args: Any, kwargs: Any) -> Any:
    target, source = args[:2]
    is_simple = type(source) is LazyTensor and type(target) is not LazyTensor
    return target if is_simple and _fill(target, source._view) else None


def _wrap(view: View | None, like: torch.Tensor) -> Any:
    """torch requires a view to be an inference tensor only if its base is one."""
    if view is None:
        return None
    with torch.inference_mode(like.is_inference()):
        return LazyTensor(view)


def _take_view(func: Any, args: Any, kwargs: Any) -> Any:
    if type(args[0]) is not LazyTensor:
        return None
    view = args[0]._view
    result = func(operations.as_meta(view), *args[1:], **kwargs)
    is_list = isinstance(result, (list, tuple))
    views = [operations.view_like(view.buffer, meta) for meta in (result if is_list else [result])]
    if not all(views):
        return None
    wrapped = [_wrap(each, args[0]) for each in views]
    return wrapped if is_list else wrapped[0]


def _make_copy(func: Any, args: Any, kwargs: Any) -> Any:
    view, device = args[0]._view, kwargs.get("device") or args[0]._view.buffer.device
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        return None
    settings = {key: kwargs.get(key) for key in ("dtype", "memory_format")}
    like = memory.empty_like(operations.as_meta(view), **settings)
    if device.type == "meta":
        return like
    return _wrap(operations.copy(view, like, devices.resolve_device(device)), like)


def _join(func: Any, args: Any, kwargs: Any) -> Any:
    tensors, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if any(type(tensor) is not LazyTensor for tensor in tensors):
        return None
    view = operations.join([tensor._view for tensor in tensors], axis, func is aten.stack.default)
    return view and LazyTensor(view)


def _make_new(func: Any, args: Any, kwargs: Any) -> Any:
    view = args[0]._view
    device = kwargs.get("device") or view.buffer.device
    return func(operations.as_meta(view), *args[1:], **{**kwargs, "device": device})


def _with_real_tensors(func: Any, args: Any, kwargs: Any) -> Any:
    """Slower, but never wrong. What is written or viewed stays in memory, for its other views."""
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} can't reshape a lazy tensor in place. Call it as a method.")
    schema = func._schema.arguments
    given = {**{argument.name: value for argument, value in zip(schema, args)}, **kwargs}
    aliased = [given.get(argument.name) for argument in schema if argument.alias_info]
    lazies = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is LazyTensor]
    kept = [leaf for leaf in tree_leaves(aliased) if type(leaf) is LazyTensor]
    kept += (lazy for lazy in lazies if id(lazy) in LazyTensor.held)  # they will be used again
    if func.namespace != "aten":  # c10d, for one, writes to arguments that it does not mark
        kept = lazies
    for lazy in lazies:
        if lazy._view.buffer.real is None:
            lazy._view.buffer.reader.unknown_operations += 1
            log.debug("%s reads a lazy tensor of shape %s", func, lazy._view.geometry.shape)
    keep_all([lazy._view.buffer for lazy in kept])
    with torch.inference_mode(False):
        real = {id(lazy): lazy._view.read() for lazy in lazies}
    args, kwargs = tree_map_only(LazyTensor, lambda lazy: real[id(lazy)], (args, kwargs))
    result = func(*args, **kwargs)
    originals = {id(real[id(lazy)]): lazy for lazy in kept}
    for lazy in kept:
        if real[id(lazy)].shape != lazy._view.geometry.shape:
            raise RuntimeError(
                f"{func} can't resize a lazy tensor. Give it one of the right shape."
            )
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


_HANDLERS: dict[Any, Callable[[Any, Sequence[Any], Any], Any]] = {
    aten.copy_.default: _copy_into,
    aten._unsafe_view.default: _take_view,
    aten.unsafe_split.Tensor: _take_view,
    aten.unsafe_split_with_sizes.default: _take_view,
    aten.detach_.default: lambda func, args, kwargs: args[0],
    aten._to_copy.default: _make_copy,
    aten.clone.default: _make_copy,
    aten.cat.default: _join,
    aten.stack.default: _join,
    **{
        getattr(aten, form.format(kind)).default: _make_new
        for kind in ("empty", "zeros", "ones", "full")
        for form in ("{}_like", "new_{}")
    },
}
