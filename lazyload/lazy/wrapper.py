"""What a lazy tensor holds. It is a meta tensor that reports another device, so that torch refuses
to take its memory for another tensor's, as `param.data = lazy` would."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.reader import Reader
from lazyload.runtime import torch_private

torch_private.require_parameter_flag()

_META = torch.device("meta")
_new = tuple.__new__  # a named tuple's own constructor would add a tenth to `narrow`
DETACHED = "DETACHED"  # torch lets an inference tensor be written, once detached outside that mode


class Lineage(NamedTuple):
    """What autograd would know of an eager tensor. Its real successor is given the same."""

    root: View  # the saved tensor, or the copy, that it derives from
    counter: object  # equal for those that share a version counter; None for an inference tensor
    base: Wrapper | None = None  # of a view
    creation: str = "DEFAULT"  # how a view was made, by torch's CreationMeta; or DETACHED


class Wrapper(torch.Tensor):
    _view: View
    _lineage: Lineage
    _has_views = False
    # By id, the parameters and the modules' buffers.
    owned: ClassVar[weakref.WeakValueDictionary[int, Wrapper]] = weakref.WeakValueDictionary()

    @staticmethod
    def __new__(cls: Any, view: View, lineage: Lineage | None = None, **attributes: Any) -> Any:
        if type(view) is not View:  # accelerate remakes a parameter by calling its type
            requires_grad = attributes.get("requires_grad", lineage is not False)  # type: ignore[comparison-overlap]
            return torch.nn.Parameter(view, requires_grad)  # type: ignore[arg-type]
        is_inference = torch.is_inference_mode_enabled()
        if lineage is None:
            lineage = Lineage(view, None if is_inference else object())
        elif is_inference is not (lineage.counter is None):
            with torch.inference_mode(not is_inference):  # an alias is of its source's kind
                return cls(view, lineage)
        buffer, (shape, strides, offset) = view
        tensor = torch_private.make_wrapper_subclass(
            cls,
            shape,
            strides,
            offset,
            None,
            buffer.dtype,
            torch.strided,
            _META,
            dispatch_device=True,
        )
        tensor._view, tensor._lineage = view, lineage
        torch_private.forbid_data_ptr(tensor)  # for extensions that bypass dispatch
        key, aliases = id(tensor), buffer.tensors
        aliases[key] = buffer.reader.tensors[key] = weakref.ref(tensor, partial(aliases.pop, key))
        return tensor

    def __init__(self, view: View, lineage: Lineage | None = None, **attributes: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        buffer, (shape, _, _) = self._view
        if buffer.reader.keeps_rereads:  # a script that knows nothing of us prints its values
            values = self._view.read().detach().requires_grad_(self.requires_grad)
            return repr(
                torch.nn.Parameter(values, self.requires_grad) if self._is_param else values
            )
        return f"LazyTensor(shape={list(shape)}, dtype={buffer.dtype}, device='{buffer.device}')"

    @property
    def _is_param(self) -> bool:
        """nn.Parameter sets this on a subclass, and leaves its type as it is."""
        return bool(self.__dict__.get("_is_param"))

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.__dict__["_is_param"] = value
        self.owned[id(self)] = self


def as_view(parent: Wrapper, view: View, has_siblings: bool = False) -> Any:
    """`has_siblings` is for the results of `split` and its like."""
    root, counter, base, creation = parent._lineage
    if counter is None:
        return type(parent)(view, Lineage(root, None))
    if torch.is_inference_mode_enabled():
        creation = "INFERENCE_MODE"
    elif creation != "INFERENCE_MODE":
        if not torch.is_grad_enabled():
            creation = "NO_GRAD_MODE"
        elif has_siblings:
            creation = "MULTI_OUTPUT_NODE"
    if base is None:
        base, parent._has_views = parent, True
    return Wrapper.__new__(type(parent), view, _new(Lineage, (root, counter, base, creation)))


def inherit_requires_grad(values: Any) -> Any:
    """For views that autograd did not see being made."""
    for lazy in lazies_among(values):
        if lazy._lineage.base is not None and lazy._lineage.base.requires_grad:
            lazy.requires_grad_()
    return values


def as_other_dtype(parent: Wrapper, view: View) -> Any:
    """Unlike other aliases, it is an inference tensor just if it is made in that mode."""
    root, counter, _, _ = parent._lineage
    counter = None if torch.is_inference_mode_enabled() else counter or object()
    return type(parent)(view, Lineage(root, counter))


def as_detached(parent: Wrapper, view: View, shares_counter: bool = True) -> Any:
    """An alias with no graph. Those of `detach` share the version counter, and `.data` does not."""
    root, counter, _, _ = parent._lineage
    if counter is not None and not shares_counter:
        counter = object()
    is_detached = counter is None and not torch.is_inference_mode_enabled()
    return type(parent)(view, Lineage(root, counter, None, DETACHED if is_detached else "DEFAULT"))


def lazies_among(values: Any) -> list[Wrapper]:
    return [leaf for leaf in torch_private.tree_leaves(values) if isinstance(leaf, Wrapper)]


def live_tensors(holder: Buffer | Reader) -> list[Wrapper]:
    """The lazy tensors that share a buffer's memory, or that come from a reader."""
    found = [ref() for ref in list(holder.tensors.values())]
    lazies = [tensor for tensor in found if isinstance(tensor, Wrapper)]
    for lazy in lazies:
        torch_private.fix_weakref(lazy)  # torch may be the only one that still refers to it
    return lazies
