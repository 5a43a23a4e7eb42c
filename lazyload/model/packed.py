"""Fills a tensor subclass, such as torchao's, from the parts that a pickle has of one like it."""

from __future__ import annotations

import pickle
from typing import Any, Mapping

from lazyload.core.expression import Expression, views_of
from lazyload.formats.opaque import plain
from lazyload.formats.tensor_classes import Packed
from lazyload.formats.unpickler import Unpickler
from lazyload.model.tensors import ModelTensor, ModelTensors
from lazyload.planning.specs import Target, TensorSpec, TensorSpecs, make_specs
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import is_dtensor
from lazyload.runtime.memory import is_wrapper


def is_packed(tensor: Any) -> bool:
    return is_wrapper(tensor) and not is_dtensor(tensor) and hasattr(tensor, "__tensor_flatten__")


def unpack(
    tensors: ModelTensors, specs: TensorSpecs, saved: Mapping[Expression, Packed], has_hooks: bool
) -> tuple[ModelTensors, TensorSpecs, list[ModelTensor]]:
    """Puts the parts in place of each subclass, on both sides. Also gives those of the model.

    In `specs`, a saved one has its first part as its expression, by which `saved` has it.
    """
    records = {view.record for first in saved for view in views_of(first)}
    named, expressions = dict(tensors.named), {name: spec.tensor for name, spec in specs.items()}
    parts: dict[ModelTensor, dict[str, ModelTensor]] = {}
    for name, entry in tensors.named.items():
        if name in specs and any(view.record in records for view in views_of(specs[name].tensor)):
            entry.fault = entry.fault or _fault(entry, specs[name], saved, has_hooks)
            if not entry.fault:
                del expressions[name]
                for key, tensor in saved[specs[name].tensor].parts.items():
                    part = ModelTensor(f"{name}.{key}", getattr(entry.tensor, key))
                    parts.setdefault(entry, {}).setdefault(key, part)
                    expressions[f"{name}.{key}"] = tensor
    for name, entry in tensors.named.items():
        if entry in parts:
            del named[name]
            named.update({f"{name}.{key}": part for key, part in parts[entry].items()})
    every = [e for entry in tensors.every for e in parts.get(entry, {"": entry}).values()]
    return ModelTensors(named, every), make_specs("", expressions, Target(), bool), list(parts)


def follow_parts(entry: ModelTensor) -> None:
    """The subclass keeps a device of its own, which its parts may have left."""
    tensor: Any = entry.tensor
    keys, settings = tensor.__tensor_flatten__()
    parts = {key: getattr(tensor, key) for key in keys}
    if parts[keys[0]].device != tensor.device:
        moved = type(tensor).__tensor_unflatten__(parts, settings, tensor.shape, tensor.stride())
        torch_private.swap_contents(tensor, moved)


def _fault(
    entry: ModelTensor, spec: TensorSpec, saved: Mapping[Expression, Packed], has_hooks: bool
) -> str:
    tensor: Any = entry.tensor
    packed, kind = saved.get(spec.tensor), type(tensor).__name__
    if packed is None or has_hooks or entry.is_untied:
        return "it is saved quantized, so it can't be cast, cut, untied or given to load hooks"
    if not is_packed(tensor) or packed.kind != kind:
        return f"{packed.kind} in the checkpoint, {kind} in the model; quantize the model alike"
    keys, _ = tensor.__tensor_flatten__()
    parts = {key: getattr(tensor, key) for key in keys}
    own = {key: (str(t.dtype).rpartition(".")[2], tuple(t.shape)) for key, t in parts.items()}
    theirs = {key: (part.dtype.name, part.shape) for key, part in packed.parts.items()}
    differing = [key for key in {**own, **theirs} if own.get(key) != theirs.get(key)]
    for key, value in packed.settings.items():
        if key not in parts and plain(value) != _as_saved(getattr(tensor, key, None)):
            differing.append(key)
    if packed.shape != tensor.shape:
        differing.append("shape")
    return f"its {', '.join(differing)} differ; quantize the model alike" if differing else ""


def _as_saved(value: Any) -> Any:
    return plain(Unpickler("the model", pickle.dumps(value, 2)).load())
