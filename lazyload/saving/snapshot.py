"""A caller's state as a payload of plain values, and the tensors that it refers to."""

from __future__ import annotations

import inspect
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple

import numpy
import torch
from torch import nn

from lazyload.core.limits import MAX_NESTING
from lazyload.errors import UsageError
from lazyload.formats.pickler import MAX_INTEGER_BITS, Call, Global, TensorRef, ordered
from lazyload.formats.tree import key_text
from lazyload.formats.tree.flatten import KeyPath
from lazyload.frameworks import conventions
from lazyload.frameworks.wrappers import plain_names
from lazyload.resume.optimizer import GROUPS, STATE
from lazyload.resume.stateful import OPTIONAL_KEYS
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import is_dtensor
from lazyload.saving.agreement import digest

MAX_ITEMIZED = 100  # ranks compare a longer list, such as a sampler's order, as a whole


class Found(NamedTuple):
    tensor: torch.Tensor
    is_weight: bool  # not an optimizer's or a scheduler's, so that `dtype` applies
    is_buffer: bool  # a module's, which ranks may each have updated for themselves


@dataclass
class Snapshot:
    payload: Any = None
    tensors: dict[str, Found] = field(default_factory=dict)  # by their flat names
    values: dict[str, str] = field(default_factory=dict)  # all else as text, for ranks to compare
    not_flat: list[str] = field(default_factory=list)  # what keeps it from being names and tensors
    faults: list[Exception] = field(default_factory=list)
    has_dtensors: bool = False

    @property
    def is_mapping(self) -> bool:
        return getattr(self.payload, "items", None) is not None  # a dict, or an ordered one


def take_snapshot(state: Any) -> Snapshot:
    """Goes on past faults, since only the whole state tells whether other ranks wait to hear."""
    walk = _Walk()
    walk.snapshot.payload = walk.visit(state, (), True)
    return walk.snapshot


class _Walk:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._open: set[int] = set()
        self._buffers: set[KeyPath] = set()

    def visit(self, value: Any, path: KeyPath, is_weight: bool) -> Any:
        try:
            if isinstance(value, torch.Tensor):
                return self._tensor(value, path, is_weight)
            if len(path) == 1:
                self.snapshot.not_flat.append(_name(path))
            if id(value) in self._open or len(path) > MAX_NESTING:
                raise _refusal(path, "contains itself")
            self._open.add(id(value))
            try:
                return self._compound(value, path, is_weight)
            finally:
                self._open.remove(id(value))
        except Exception as error:
            self.snapshot.faults.append(error)
            return None

    def _tensor(self, tensor: torch.Tensor, path: KeyPath, is_weight: bool) -> TensorRef:
        snapshot, name = self.snapshot, _name(path)
        snapshot.has_dtensors |= is_dtensor(tensor)
        if len(path) == 1 and not isinstance(path[0], str):
            snapshot.not_flat.append(name)
        if name in snapshot.tensors:  # "a.b" beside "b" in "a"
            name = repr(path)
        snapshot.tensors[name] = Found(tensor, is_weight, path in self._buffers)
        ref = TensorRef(name, tensor.requires_grad, isinstance(tensor, nn.Parameter))
        if ref.requires_grad or ref.is_parameter:
            snapshot.values[repr(path)] = repr(ref)
        return ref

    def _compound(self, value: Any, path: KeyPath, is_weight: bool) -> Any:
        if isinstance(value, nn.Module):
            return self._mapping(self._module_state(value, path), path, is_weight)
        if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
            if isinstance(value, torch.optim.Optimizer):  # before its first step, it has no state
                parameters = (each for group in value.param_groups for each in group["params"])
                self.snapshot.has_dtensors |= any(map(is_dtensor, parameters))
            return self.visit(value.state_dict(), path, False)
        if isinstance(value, Mapping) and type(value) is not Counter:
            return self._mapping(
                value, path, is_weight and not (GROUPS in value and STATE in value)
            )
        if isinstance(value, (list, tuple)) and type(value) is not torch.Size:
            text = f"a {type(value).__name__} of {len(value)}"
            if len(value) > MAX_ITEMIZED and {int, float, str}.issuperset(map(type, value)):
                items = [_plain(item, path) for item in value]
                text += f" with the hash {digest(items)}"
            else:
                items = [self.visit(item, (*path, n), is_weight) for n, item in enumerate(value)]
            self.snapshot.values[repr(path)] = text
            return items if isinstance(value, list) else tuple(items)
        plain = _plain(value, path)
        self.snapshot.values[repr(path)] = repr(plain)
        return plain

    def _mapping(self, mapping: Mapping[Any, Any], path: KeyPath, is_weight: bool) -> Any:
        items = {
            _plain(key, (*path, key)): self.visit(item, (*path, key), is_weight)
            for key, item in mapping.items()
            if not (key in OPTIONAL_KEYS and inspect.isroutine(item))  # an old scheduler's own
        }
        is_ordered, versions = (
            isinstance(mapping, OrderedDict),
            torch_private.module_versions(mapping),
        )
        self.snapshot.values[repr(path)] = "an OrderedDict" if is_ordered else "a dict"
        if not is_ordered:
            return items
        saved = take_snapshot(versions).payload if versions else None
        return ordered(items, torch_private.versions_attribute(saved) if saved else None)

    def _module_state(self, module: nn.Module, path: KeyPath) -> Mapping[str, Any]:
        has_dtensors = any(map(is_dtensor, module.parameters()))
        self.snapshot.has_dtensors |= has_dtensors
        if not has_dtensors and max(map(conventions.tensor_parallel_degree, module.modules())) > 1:
            raise _refusal(
                path,
                "is split among ranks as plain tensors, which don't say what part each is",
                "Use its save_pretrained, or a transformers that splits it into DTensors.",
            )
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in module.modules()):
            raise _refusal(
                path,
                "is wrapped in FullyShardedDataParallel, whose state_dict() gathers it",
                "Shard it with fully_shard, or save a state dict of DTensors.",
            )
        if any(hasattr(parameter, "ds_shape") for parameter in module.parameters()):
            raise _refusal(
                path,
                "is partitioned by ZeRO-3, so its parameters are empty placeholders",
                "Use DeepSpeed's save_checkpoint, and then `lazyload convert`.",
            )
        own, plain = module.state_dict(), plain_names(module)
        state = OrderedDict((plain(name), value) for name, value in own.items())
        if len(state) < len(own):
            raise _refusal(path, "has names that differ only in their wrappers' parts")
        versions = torch_private.module_versions(own)
        if versions:  # the innermost module comes last, and gives its wrappers' names its version
            renamed = OrderedDict((plain(f"{k}.").rstrip("."), v) for k, v in versions.items())
            torch_private.set_module_versions(state, renamed)
        for prefix, inner in module.named_modules(remove_duplicate=False):
            buffers = dict(torch_private.own_buffers(inner).items())  # a script's is no real dict
            names = (f"{prefix}.{key}".lstrip(".") for key in buffers)
            self._buffers.update((*path, plain(name)) for name in names)
        return state


def _plain(value: Any, path: KeyPath) -> Any:
    """A key, or a value that holds no tensor. Subclasses and numpy's scalars become Python's."""
    if isinstance(value, numpy.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if value is None or type(value) is bool:
        return value
    if isinstance(value, int) and value.bit_length() <= MAX_INTEGER_BITS:
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray)):
        data = Call(Global("_codecs", "encode"), (value.decode("latin-1"), "latin1"))
        return data if isinstance(value, bytes) else Call(Global("builtins", "bytearray"), (data,))
    if isinstance(value, complex):
        return Call(Global("builtins", "complex"), (value.real, value.imag))
    if isinstance(value, torch.dtype):
        return Global("torch", str(value).rpartition(".")[2])
    if isinstance(value, torch.device):
        return Call(Global("torch", "device"), (str(value),))
    if type(value) is torch.Size:
        return Call(Global("torch", "Size"), (tuple(value),))
    if isinstance(value, tuple):
        return tuple(_plain(item, path) for item in value)
    if isinstance(value, set):
        return Call(
            Global("builtins", "set"), (sorted((_plain(v, path) for v in value), key=repr),)
        )
    if type(value) is Counter:
        counts = {_plain(key, path): _plain(count, path) for key, count in value.items()}
        return Call(Global("collections", "Counter"), (counts,))
    advice = "Use torch.from_numpy or tolist()." if isinstance(value, numpy.ndarray) else ""
    raise _refusal(
        path,
        f"is a {type(value).__name__}, which torch.load would refuse to open",
        advice or "Make it numbers, text, lists, dicts or tensors, or leave it out.",
    )


def _name(path: KeyPath) -> str:
    return ".".join(map(key_text, path))


def _refusal(path: KeyPath, fault: str, advice: str = "") -> UsageError:
    what = f"The state's {_name(path)!r}" if path else "The state"
    return UsageError(f"{what} {fault}. Nothing was saved. {advice}".rstrip())
