"""Every private API of torch that lazyload uses. No other module names one.

Each is looked up at its first use, so a torch that has renamed it gives an error that says so.
Write `torch_private.name` where it is used: importing the name would look it up too early.
"""

from __future__ import annotations

import importlib
import re
from functools import reduce
from operator import attrgetter
from typing import Any, Callable

import torch

from lazyload.errors import UsageError

VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# By our name, the module and the path in it.
_GLOBALS = {
    "count_dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "forbid_data_ptr": "torch:_C._set_throw_on_mutable_data_ptr",
    "legacy_loader": "torch.serialization:_legacy_load",
    "make_subclass": "torch:Tensor._make_subclass",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "no_subclass_functions": "torch:_C.DisableTorchFunctionSubclass",
    "open_zip_writer": "torch.serialization:_open_zipfile_writer",
    "parse_to": "torch:_C._nn._parse_to",
    "storage_restorer": "torch.serialization:_get_restore_location",
    "swap_tensor_impl": "torch:_C._swap_tensor_impl",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "zip_loader": "torch.serialization:_load",
}


def __getattr__(name: str) -> Any:
    if name not in _GLOBALS:
        raise AttributeError(name)
    module, path = _GLOBALS[name].split(":")
    try:
        found = reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        raise _missing(f"{module}.{path}") from None
    globals()[name] = found  # later uses don't come here
    return found


def place_of(name: str) -> tuple[Any, str]:
    """The module that holds a function, and the function's name there, to patch it."""
    __getattr__(name)
    module, path = _GLOBALS[name].split(":")
    return importlib.import_module(module), path


def untyped_storage(tensor: torch.Tensor) -> Any:
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage()
    storage: Any = tensor.storage()
    return storage.untyped() if hasattr(storage, "untyped") else storage._untyped()


def _attribute(owner: str, name: str) -> Callable[[Any], Any]:
    get = attrgetter(name)

    def checked(instance: Any) -> Any:
        try:
            return get(instance)
        except AttributeError:
            raise _missing(f"{owner}.{name}") from None

    return checked


own_buffers = _attribute("Module", "_buffers")
own_parameters = _attribute("Module", "_parameters")
storage_identity = _attribute("UntypedStorage", "_cdata")
schema_of = _attribute("OpOverload", "_schema")


def _missing(name: str) -> UsageError:
    return UsageError(
        f"lazyload needs {name}, which torch {torch.__version__} does not have. Upgrade lazyload, "
        "or install an earlier torch."
    )
