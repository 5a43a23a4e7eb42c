"""Puts an optimizer's state where its `load_state_dict` would, so that this copies nothing."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lazyload.core.text import listing
from lazyload.errors import CheckpointError
from lazyload.formats.tree import ABSENT, as_mapping, key_text
from lazyload.resume.pairing import Names, Unpaired, pair
from lazyload.resume.slots import Restore, Slot, slots_in
from lazyload.resume.state import Leaf, items_of
from lazyload.resume.stateful import conform
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import local_tensor
from lazyload.runtime.rebuild import rebuild

GROUPS, STATE = "param_groups", "state"
MAX_SEARCH_DEPTH = 3
# One number for a parameter, even if that parameter is a scalar itself.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class Parameters(NamedTuple):
    """What the state's modules tell of an optimizer's parameters."""

    names: Names
    placements: Mapping[torch.Tensor, tuple[torch.device, torch.dtype]]  # once they are loaded
    rename: Callable[[str], str]


class _Uncopied(dict):  # type: ignore[type-arg]
    """Before torch 2.1, `load_state_dict` starts with a deep copy of all that it is given."""

    def __deepcopy__(self, _: object) -> _Uncopied:
        return self


def find_optimizer(source: str, tree: Any, tree_key: str | None) -> Any:
    """The branch of the only optimizer in `tree`."""
    level = {id(tree): (tree_key or "", tree)}
    for _ in range(MAX_SEARCH_DEPTH + 1):
        found = [(key, branch) for key, branch in level.values() if _has_groups(branch)]
        if len(found) > 1:
            raise CheckpointError(
                f"{source} holds several optimizers. Pass one of these as key: "
                f"{listing(key for key, _ in found)}."
            )
        if found:
            return found[0][1]
        level = {
            id(item): (f"{key}.{key_text(step)}" if key else key_text(step), item)
            for key, branch in level.values()
            for step, item in items_of(branch)
            if isinstance(item, (dict, list))
        }
    raise CheckpointError(
        f"{source} holds no optimizer's state dict. Pass the file that has it, or its key."
    )


def restore_optimizer(source: str, leaf: Leaf, branch: Any, parameters: Parameters) -> Restore:
    optimizer, label = leaf.value, leaf.name or "the optimizer"
    if branch is ABSENT:
        return Restore(missing=[label])
    saved = rebuild(source, branch, Slot, leaf.name)
    is_stock = _loads_as_torch_does(optimizer)
    try:
        saved, is_ordered = _normalized(saved), isinstance(saved, dict) and GROUPS in saved
        names, _, rename = parameters
        pairing = pair(optimizer.param_groups, saved[GROUPS], names, rename, is_ordered)
    except Unpaired as fault:
        if is_stock:
            return Restore(faults=[f"{label}: {fault}"])
        return Restore(saved, optimizer.load_state_dict)  # its own code may know what to do

    ids = {each for group in saved[GROUPS] for each in group["params"]}
    unused = ids - {each for group in pairing.groups for each in group["params"]}
    state = {key: value for key, value in saved[STATE].items() if key not in unused}
    groups: list[dict[str, Any]] = []
    faults: list[str] = []
    kept = {}  # the present state of parameters that were not saved
    for own, group in zip(optimizer.param_groups, pairing.groups):
        group = _settings(own, group)
        faults += _foreign_settings(optimizer, group, label) if is_stock else ()
        for position, (parameter, key) in enumerate(zip(own["params"], group["params"])):
            if key is None:
                key = group["params"][position] = ("unsaved", len(groups), position)
                if parameter in optimizer.state:
                    kept[key] = optimizer.state[parameter]
            elif key in state:
                faults += _place(optimizer, parameter, state[key], group, parameters, is_stock)
        groups.append(group)

    def load(value: dict[str, Any]) -> None:
        whole = {**value[STATE], **kept}
        optimizer.load_state_dict({**value, STATE: _Uncopied(whole) if is_stock else whole})

    prefix = f"{leaf.name}.{STATE}." if leaf.name else f"{STATE}."
    return Restore(
        {**saved, STATE: state, GROUPS: groups},
        load,
        optimizer.state.clear if is_stock else lambda: None,
        [prefix + name for name in pairing.missing],
        [prefix + name for name in pairing.unexpected],
        list(dict.fromkeys(faults)),
    )


def _has_groups(branch: Any) -> bool:
    keys = as_mapping(branch) or ()
    return any(type(key) is str and key.partition(".")[0] == GROUPS for key in keys)


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    """Other code may want the saved dtypes, the present state, or groups that don't match."""
    method = getattr(optimizer.load_state_dict, "__func__", None)
    hooks = torch_private.optimizer_load_hooks(optimizer)
    return method is Optimizer.load_state_dict and not hooks


def _steps_as_torch_does(optimizer: Optimizer) -> bool:
    """Only then is it known what its state and its settings must be."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _normalized(saved: Any) -> dict[Any, Any]:
    """A distributed checkpoint has the indexes as text, and no `state` before the first step."""
    if not (isinstance(saved, dict) and _has_groups(saved)):
        raise Unpaired("what the checkpoint has under this key is no optimizer's state dict")
    saved = saved if GROUPS in saved else _unflattened(saved)
    groups, state = saved[GROUPS], saved.get(STATE, {})
    is_valid = (
        type(groups) is list
        and isinstance(state, dict)
        and all(
            isinstance(group, dict)
            and type(group.get("params")) is list
            and all(type(each) in (int, str) for each in group["params"])
            for group in groups
        )
    )
    if not is_valid:
        raise Unpaired(f"its saved {GROUPS} or {STATE} are not as torch saves them")
    ids = {str(each): each for group in groups for each in group["params"]}
    return {**saved, STATE: {ids.get(key, key): value for key, value in state.items()}}


def _unflattened(flat: dict[Any, Any]) -> dict[str, Any]:
    """Undoes flatten_optimizer_state_dict, which gives each parameter its group's settings."""
    settings: dict[str, dict[str, Any]] = {}
    state: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        top, _, rest = str(key).partition(".")
        name, _, last = rest.rpartition(".")
        (settings if top == GROUPS else state).setdefault(name, {})[last] = value
    if state.keys() - settings.keys():
        raise Unpaired("its state is nested, and was flattened. Save it without that option")
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        groups.setdefault(repr(sorted(own.items())), {**own, "params": []})["params"].append(name)
    return {STATE: state, GROUPS: list(groups.values())}


def _settings(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A group of which nothing was saved stays as it is."""
    current = {key: value for key, value in own.items() if key != "params"}
    settings = {key: value for key, value in saved.items() if key != "params"}
    if not settings and not any(key is not None for key in saved["params"]):
        return {**current, "params": list(saved["params"])}
    return {**conform(settings, current), "params": list(saved["params"])}


def _foreign_settings(optimizer: Optimizer, group: dict[str, Any], label: str) -> Iterator[str]:
    """Flags differ among torch's releases, so only the numbers tell optimizers apart."""
    numbers = [k for k, v in optimizer.defaults.items() if type(v) in (int, float, tuple)]
    lost = [key for key in numbers if key not in group]
    if lost and _steps_as_torch_does(optimizer):
        yield (
            f"{label}: the checkpoint lacks {listing(lost)}, so it is not from "
            f"{type(optimizer).__name__}"
        )


def _place(
    optimizer: Optimizer,
    parameter: torch.Tensor,
    state: Any,
    group: dict[str, Any],
    parameters: Parameters,
    is_stock: bool,
) -> Iterator[str]:
    """Places the slots of one parameter's state, and yields what is wrong with them."""
    device, dtype = parameters.placements.get(parameter, (parameter.device, parameter.dtype))
    present = optimizer.state.get(parameter, {}) if is_stock else {}
    for key, value in state.items() if isinstance(state, dict) else [(None, state)]:
        for slot in slots_in(value):
            shape = slot.saved.shape
            if device.type == "meta":
                yield f"{slot.name}: its parameter is on the meta device, so load the model with it"
            elif key == "step":
                if group.get("capturable") or group.get("fused"):
                    slot.place_whole(device, torch.float32 if is_stock else slot.dtype)
            elif is_lazy(parameter):
                slot.place_whole(device, slot.dtype)
            elif is_stock and not _fits(optimizer, key, shape, parameter):
                yield (
                    f"{slot.name}: shape {list(shape)} in the checkpoint, for a parameter of shape "
                    f"{list(parameter.shape)}"
                )
            else:
                to = dtype if is_stock and dtype.is_floating_point else slot.dtype
                if not shape and (parameter.dim() or key in _COUNTERS):
                    slot.place_whole(device, to)
                else:
                    slot.place(parameter, device, to)
                slot.held_bytes = _bytes_on(device, present.get(key)) if slot is value else 0


def _fits(optimizer: Optimizer, key: Any, shape: tuple[int, ...], parameter: torch.Tensor) -> bool:
    own = tuple(parameter.shape)
    if isinstance(optimizer, torch.optim.LBFGS):  # one flat vector for all the parameters
        everything = optimizer.param_groups[0]["params"]
        return shape in ((), (sum(p.numel() * (1 + p.is_complex()) for p in everything),))
    factored = {"row_var": (*own[:-1], 1), "col_var": (*own[:-2], 1, *own[-1:])}  # Adafactor's
    return not _steps_as_torch_does(optimizer) or shape in ((), factored.get(key, own))


def _bytes_on(device: torch.device, value: Any) -> int:
    if not isinstance(value, torch.Tensor) or value.device != device:
        return 0
    return local_tensor(value).numel() * value.element_size()
