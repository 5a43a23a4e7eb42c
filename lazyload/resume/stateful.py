"""Schedulers, gradient scalers, anything else with `load_state_dict`, and plain values.

torch.distributed.checkpoint saves every key as text, every mapping as a dict, and no empty one. So
what was saved is given the form of what the caller has now.
"""

from __future__ import annotations

import inspect
import re
from collections import Counter, OrderedDict, defaultdict
from functools import partial
from typing import Any, Callable, Iterator

import torch

from lazyload.errors import UsageError
from lazyload.formats.tree import ABSENT, key_text
from lazyload.resume.slots import Restore, Slot, dict_like
from lazyload.resume.state import Leaf, items_of
from lazyload.runtime.dtensor import is_dtensor
from lazyload.runtime.rebuild import rebuild

_TORCH_MODULES = ("torch.optim.", "torch.amp.", "torch.cuda.amp.", "torch.cpu.amp.")
_ANNEAL = "anneal_func"  # a method that older schedulers save, and newer ones choose themselves
# Only some releases of torch save these.
OPTIONAL_KEYS = ("verbose", "default_min_lr", _ANNEAL, "scale_fn")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def restore_stateful(source: str, leaf: Leaf, branch: Any) -> Restore:
    has_state = callable(getattr(leaf.value, "state_dict", None))
    current = leaf.value.state_dict() if has_state else None
    if branch is ABSENT:
        return Restore(missing=[] if is_hollow(current) else [leaf.name])
    is_torchs = type(leaf.value).__module__.startswith(_TORCH_MODULES)
    if is_torchs and isinstance(branch, dict) and _ANNEAL not in (current or ()):
        branch = {key: value for key, value in branch.items() if key != _ANNEAL}
    saved = rebuild(source, branch, Slot, leaf.name, dict(_functions(current, leaf.name)))
    saved = conform(saved, current)
    if not is_torchs:
        return Restore(saved, leaf.value.load_state_dict)
    # torch's schedulers take any dict without a look.
    keys = saved if isinstance(saved, dict) else ()
    lost = [k for k in current or () if not (k in keys or k[0] == "_" or k in OPTIONAL_KEYS)]
    if lost:
        return Restore(missing=[f"{leaf.name}.{key}" for key in lost])
    return Restore(saved, leaf.value.load_state_dict)


def restore_value(source: str, leaf: Leaf, branch: Any, is_distributed: bool) -> Restore:
    if isinstance(leaf.container, tuple):
        raise UsageError(
            f"The state's {leaf.name!r} is in a tuple, so it can't be replaced. Use a list."
        )
    if branch is ABSENT:
        return Restore(missing=[] if is_hollow(leaf.value) else [leaf.name])
    saved = rebuild(source, branch, Slot, leaf.name)
    if is_distributed:
        saved = conform(saved, leaf.value)
    return Restore(saved, partial(leaf.container.__setitem__, leaf.path[-1]))


def conform(saved: Any, current: Any) -> Any:
    """Also places each slot as the current tensor is placed."""
    if isinstance(saved, Slot) and isinstance(current, torch.Tensor) and not current.is_meta:
        if saved.saved.shape == current.shape or not is_dtensor(current):
            saved.place(current, current.device, saved.dtype)
    elif isinstance(saved, dict) and isinstance(current, dict):
        return _conform_dict(saved, current)
    elif type(saved) in (list, tuple) and isinstance(current, (list, tuple)):
        rest = current[len(saved) :]
        items = [*map(conform, saved, current), *saved[len(current) :]]
        return type(saved)([*items, *rest] if is_hollow(list(rest)) else items)
    elif saved is None and type(current) is dict and not current:
        return current  # a gap in a list
    return saved


def is_hollow(value: Any) -> bool:
    """Whether it is only empty dicts, of which a distributed checkpoint keeps no trace."""
    if isinstance(value, dict):
        return all(map(is_hollow, value.values()))
    return isinstance(value, list) and bool(value) and all(map(is_hollow, value))


def _conform_dict(saved: dict[Any, Any], current: dict[Any, Any]) -> dict[Any, Any]:
    keys: dict[Any, Any] = {}
    if all(type(key) is str for key in saved):
        if current and all(type(key) is int for key in current):
            keys = {key: int(key) for key in saved if _INTEGER.fullmatch(key)}
        keys.update((str(key), key) for key in current if str(key) not in current)
    pairs = {keys.get(key, key): item for key, item in saved.items()}
    pairs = {key: conform(item, current.get(key, ABSENT)) for key, item in pairs.items()}
    pairs.update((k, item) for k, item in current.items() if k not in pairs and is_hollow(item))
    is_demoted = type(saved) is dict and type(current) in (Counter, OrderedDict, defaultdict)
    return dict_like(current if is_demoted else saved, pairs.items())


def _functions(value: Any, name: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Older schedulers save their own methods."""
    if inspect.isroutine(value):
        yield name, value
    for key, item in items_of(value):
        yield from _functions(item, f"{name}.{key_text(key)}")
