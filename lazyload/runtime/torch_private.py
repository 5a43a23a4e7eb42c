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
    "CreationMeta": "torch:_C._autograd.CreationMeta",
    "DispatchKey": "torch:_C.DispatchKey",
    "count_dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "fix_weakref": "torch:Tensor._fix_weakref",
    "forbid_data_ptr": "torch:_C._set_throw_on_mutable_data_ptr",
    "has_kernel": "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "is_view": "torch:Tensor._is_view",
    "make_subclass": "torch:Tensor._make_subclass",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "no_subclass_functions": "torch:_C.DisableTorchFunctionSubclass",
    "parse_to": "torch:_C._nn._parse_to",
    "set_creation_meta": "torch:_C._autograd._set_creation_meta",
    "swap_tensor_impl": "torch:_C._swap_tensor_impl",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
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
run_kernel = _attribute("OpOverload", "_op_dk")
schema_of = _attribute("OpOverload", "_schema")


def _missing(name: str) -> UsageError:
    return UsageError(
        f"lazyload needs {name}, which torch {torch.__version__} does not have. Upgrade lazyload, "
        "or install an earlier torch."
    )
