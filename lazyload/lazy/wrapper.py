"""What a lazy tensor holds. It is a meta tensor that reports another device, so that torch refuses
to take its memory for another tensor's, as `param.data = lazy` would."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

import torch

from lazyload.lazy.buffer import View
from lazyload.runtime import torch_private

_META = torch.device("meta")


class Wrapper(torch.Tensor):
    _view: View
    # By id, those that a module holds, or that were made parameters.
    owned: ClassVar[weakref.WeakValueDictionary[int, Wrapper]] = weakref.WeakValueDictionary()

    @staticmethod
    def __new__(cls: Any, view: View) -> Any:
        shape, strides, offset = view.geometry
        tensor = torch_private.make_wrapper_subclass(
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
        torch_private.forbid_data_ptr(tensor)  # for extensions that bypass dispatch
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
        self.owned[id(self)] = self


def wrap(kind: type[Wrapper], view: View | None, like: torch.Tensor) -> Any:
    """torch requires a view to be an inference tensor only if its base is one."""
    if view is None:
        return None
    with torch.inference_mode(like.is_inference()):
        return kind(view)
