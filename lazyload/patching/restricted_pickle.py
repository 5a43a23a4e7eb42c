"""A `pickle_module` for `weights_only`, where torch has none that is safe: before 2.6.

It allows the globals that a later torch allows, and those that the program has declared safe.
"""

from __future__ import annotations

import pickle
import re
from functools import partial
from typing import Any

import torch

_ALLOWED = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(bytearray|complex|set)"
    r"|torch\.(Size|device|serialization\._get_layout|_tensor\._rebuild_from_type_v2)"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|qtensor"
    r"|sparse(_csr)?_tensor|meta_tensor_no_storage|nested_tensor|wrapper_subclass"
    r"|device_tensor_from_(numpy|cpu_tensor))"
)
_CLASSES = re.compile(r"torch\.(Tensor|nn\.parameter\.Parameter|(storage\.)?_?UntypedStorage)")


class _Sealed(partial):  # type: ignore[type-arg]
    """A function that a pickle can call, but not alter."""

    def __setstate__(self, _: object) -> None:
        raise pickle.UnpicklingError("a function is given a state")


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        label = f"{module}.{name}"
        for safe in getattr(torch.serialization, "get_safe_globals", list)():
            if label == f"{safe.__module__}.{safe.__name__}":
                return safe
        if module == "torch" and isinstance(vars(torch).get(name), (torch.dtype, torch.qscheme)):
            return vars(torch)[name]
        if _CLASSES.fullmatch(label):
            return super().find_class(module, name)
        if _ALLOWED.fullmatch(label):
            return _Sealed(super().find_class(module, name))
        raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {label} is not allowed")


def load(file: Any, **options: Any) -> Any:
    return Unpickler(file, **options).load()
