"""Every private API of torch that lazyload uses. No other module names one.

Each is looked up at its first use, so a torch that has renamed it gives an error that says so.
Write `torch_private.name` where it is used: importing the name would look it up too early.
"""

from __future__ import annotations

import importlib
import re
from copy import copy
from functools import reduce
from operator import attrgetter
from types import CellType, FunctionType
from typing import Any, Callable, Sequence

import torch

from lazyload.errors import UsageError

VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
COMPILER = "torch._dynamo"  # imported once a program may compile

# By our name, the module and the path in it.
_GLOBALS = {
    "CreationMeta": "torch:_C._autograd.CreationMeta",
    "DispatchKey": "torch:_C.DispatchKey",
    "can_set_data": "torch:_has_compatible_shallow_copy_type",
    "count_dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "fix_weakref": "torch:Tensor._fix_weakref",
    "forbid_data_ptr": "torch:_C._set_throw_on_mutable_data_ptr",
    "get_base": "torch:Tensor._base.__get__",
    "has_kernel": "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "is_view": "torch:Tensor._is_view",
    "legacy_loader": "torch.serialization:_legacy_load",
    "make_subclass": "torch:Tensor._make_subclass",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "no_functions": "torch:_C.DisableTorchFunction",
    "no_subclass_functions": "torch:_C.DisableTorchFunctionSubclass",
    "no_torch_function": "torch:_C._disabled_torch_function_impl",
    "old_global_rank": "torch.distributed.distributed_c10d:_get_global_rank",  # before torch 1.13
    "open_file": "torch.serialization:_open_file_like",
    "open_zip_writer": "torch.serialization:_open_zipfile_writer",
    "parse_to": "torch:_C._nn._parse_to",
    "set_creation_meta": "torch:_C._autograd._set_creation_meta",
    "storage_restorer": "torch.serialization:_get_restore_location",
    "swap_tensor_impl": "torch:_C._swap_tensor_impl",
    "to_copy": "torch:ops.aten._to_copy.default",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "unpatched_functions": "torch:_C._VariableFunctions",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    "use_count": "torch:Tensor._use_count",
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
    """What holds a function, and the function's name there, to patch it."""
    __getattr__(name)
    module, path = _GLOBALS[name].split(":")
    *owners, last = path.split(".")
    return reduce(getattr, owners, importlib.import_module(module)), last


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
own_modules = _attribute("Module", "_modules")
own_parameters = _attribute("Module", "_parameters")
run_kernel = _attribute("OpOverload", "_op_dk")
schema_of = _attribute("OpOverload", "_schema")


def require_parameter_flag() -> None:
    """nn.Parameter leaves a subclass's type as it is, and sets an attribute."""
    probe: Any = type("Probe", (torch.Tensor,), {})
    if "_is_param" not in vars(torch.nn.Parameter(probe(), requires_grad=False)):
        raise _missing("Tensor._is_param")


def _missing(name: str) -> UsageError:
    return UsageError(
        f"lazyload needs {name}, which torch {torch.__version__} does not have. Upgrade lazyload, "
        "or install an earlier torch."
    )


# What follows is for filling a model.

CAN_SET_DATA = "_has_compatible_shallow_copy_type"  # the operator that `tensor.data = ...` asks
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."  # in a module's name, but not in the state dict
# The Python modules whose loading code leaves a state dict's names and values as they are. The
# norms' deals with files from before torch 0.4, and with the counter that may be missing.
KNOWN_LOADERS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
)
_FSDP = ("torch.distributed.fsdp._fully_shard.", "torch.distributed._composable.fsdp.")

fsdp_offloads = _attribute("FSDPParam", "offload_to_cpu")
load_post_hooks = _attribute("Module", "_load_state_dict_post_hooks")
local_shard = _attribute("DTensor", "_local_tensor")
storage_handle = _attribute("Storage", "_cdata")
version_of = _attribute("Tensor", "_version")
_load_method = _attribute("Module", "_load_from_state_dict")
_load_pre_hooks = _attribute("Module", "_load_state_dict_pre_hooks")


def loaders_of(module: torch.nn.Module) -> list[Any]:
    """The code that load_state_dict hands a module's part of the state dict to."""
    return [*_load_pre_hooks(module).values(), _load_method(module)]


def optimizer_load_hooks(optimizer: Any) -> Any:
    """Those that run before its load_state_dict. Older releases have none."""
    if not hasattr(optimizer, "register_load_state_dict_pre_hook"):
        return {}
    return _attribute("Optimizer", "_optimizer_load_state_dict_pre_hooks")(optimizer)


def is_known_loader(hook: Any) -> bool:
    return _origin(hook) in KNOWN_LOADERS or is_fsdp_hook(hook)


def module_versions(state: Any) -> dict[str, Any]:
    return getattr(state, "_metadata", {})  # an override of state_dict() may give a plain dict


def set_module_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


def versions_attribute(versions: Any) -> dict[str, Any]:
    """As a state dict's pickle holds them."""
    return {"_metadata": versions}


def swap_contents(tensor: Any, values: Any) -> None:
    """As torch.utils.swap_tensors, but `tensor` keeps its attributes, hooks and weak references."""
    other = values.detach().requires_grad_(tensor.requires_grad)
    __getattr__("swap_tensor_impl")(tensor, other)
    if type(tensor).__name__ == "DTensor":
        tensor._local_tensor, tensor._spec = _attributes(other, "_local_tensor", "_spec")
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := _attribute("Tensor", name)(tensor):
            setattr(tensor, name, hooks)  # registers them with the new contents


def is_fsdp_hook(hook: Any) -> bool:
    return _origin(hook).startswith(_FSDP)


def fsdp_records(module: torch.nn.Module) -> dict[str, Any]:
    """FSDP2's FSDPParam for each of a module's own parameters, by name.

    Each leaves a hook on its module, so it is found even if a parent was given to fully_shard.
    """
    for base in type(module).__mro__:
        if base.__name__ == "FSDPModule" and not is_fsdp_hook(base.reshard):  # type: ignore[attr-defined]
            raise _missing(_FSDP[0][:-1])
    if not load_post_hooks(module):
        return {}
    hooks = filter(is_fsdp_hook, load_post_hooks(module).values())
    records = [cell.cell_contents for hook in hooks for cell in hook.__closure__]
    return {_attributes(record, "_module_info.param_name")[0]: record for record in records}


def fsdp_has_run(record: Any) -> bool:
    """The first forward pass fixes its dtypes, and those of the buffers that it gathers into."""
    return bool(_attributes(record, "all_gather_outputs")[0]) or "orig_dtype" in vars(record)


def fsdp_pads(record: Any) -> bool:
    """Whether any rank's shard is shorter than the first rank's."""
    padded, whole, mesh = _attributes(
        record, "padded_sharded_param_size", "_orig_size", "mesh_info"
    )
    return bool(padded.numel() * getattr(mesh, "shard_mesh_size", 1) != whole.numel())


def refresh_fsdp(records: list[Any]) -> None:
    """Shows FSDP2 a parameter's new memory, as its own load hook does. It may pad or pin it.

    A tie whose names were sharded one by one has several records. Each would pad a copy for
    itself, and an optimizer would update only the last, so they all get the first one's.
    """
    for record in records:
        holder, reset = _attributes(record, "_module_info", "reset_sharded_param")
        (record._sharded_param_data,) = _attributes(records[0], "_sharded_param_data")
        record.sharded_param = getattr(holder.module, holder.param_name)
        reset()


def split_fsdp(model: torch.nn.Module, record: Any, leaving: Sequence[tuple[Any, str]]) -> Any:
    """Gives the modules and names that leave a tie a record of their own, in the same group.

    That is what fully_shard would have made, had they been untied. The model must not have run.
    """
    info, handle = _attributes(record, "_module_info", "_post_load_hook_handle")
    hook = load_post_hooks(info.module)[handle.id]
    places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names)]
    sharded = (module for module in model.modules() if hasattr(module, "_get_fsdp_state"))
    states = [module._get_fsdp_state() for module in sharded]  # type: ignore[operator]
    groups = (vars(s).get("_fsdp_param_groups") or [s._fsdp_param_group] for s in states)
    (group,) = {g for own in groups for g in own if g and record in g.fsdp_params}
    other = copy(record)
    other.all_gather_outputs, other._orig_param_uid = [], id(other)
    group.fsdp_params.append(other)
    handle.remove()
    for each, own in ((record, [p for p in places if p not in leaving]), (other, leaving)):
        (module, name), *shared = own
        each._module_info = type(info)(module, name, *map(list, zip(*shared)))
        reset = FunctionType(hook.__code__, hook.__globals__, closure=(CellType(each),))
        each._post_load_hook_handle = module.register_load_state_dict_post_hook(reset)
    return other


def _attributes(instance: Any, *names: str) -> list[Any]:
    return [_attribute(type(instance).__name__, name)(instance) for name in names]


def _origin(hook: Any) -> str:
    """The Python module that it comes from. torch wraps a pre-hook in a class of its own."""
    hook = getattr(hook, "hook", hook)
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""
