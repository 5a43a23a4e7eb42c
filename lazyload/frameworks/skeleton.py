"""Asks transformers 5 how it would build a config's model from a source's tensors."""

from __future__ import annotations

import copy
import importlib.util
from typing import Any, Mapping, Sequence

import torch

from lazyload.core.text import log
from lazyload.errors import UsageError
from lazyload.export.skeleton import Parameter, Part, Skeleton
from lazyload.frameworks.private_api import PrivateApi, require
from lazyload.quantization.scheme import Tensors

_LOADING = "transformers.core_model_loading"
_NAMES = {
    "transformers.conversion_mapping:get_model_conversion_mapping": ("model",),
    f"{_LOADING}:rename_source_key": ("source_key", "weight_renamings", "weight_converters"),
    f"{_LOADING}:revert_weight_conversion": ("model", "state_dict"),
    f"{_LOADING}:dot_natural_key": (),
    f"{_LOADING}:WeightConverter": ("source_patterns", "target_patterns", "operations"),
}


def describe_model(config: Mapping[str, Any], tensors: Tensors) -> Skeleton | None:
    """None unless transformers itself has the model. A folder's own code is never run."""
    if not (config.get("model_type") and importlib.util.find_spec("transformers")):
        return None
    try:
        require("transformers", PrivateApi("5.1", "6", "5.27", _NAMES))
        model = _build(config)
    except UsageError:
        return None
    except Exception as error:  # each model's code fails in its own way
        log.warning("transformers can't build the model, so only the stored names serve: %r", error)
        return None
    return _describe(model, tensors) if model else None


def _build(config: Mapping[str, Any]) -> Any:
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return None
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    classes = [getattr(transformers, name, None) for name in parsed.architectures or ()]
    base = transformers.PreTrainedModel
    classes = [cls for cls in classes if isinstance(cls, type) and issubclass(cls, base)]
    for auto in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM"):
        classes.append(getattr(transformers, f"MODEL_FOR_{auto}_MAPPING").get(type(parsed), None))
    cls = next(filter(None, classes), None)
    with torch.device("meta"):  # eager attention, since a config may name a kernel to download
        return cls and cls._from_config(parsed, attn_implementation="eager")


def _describe(model: Any, tensors: Tensors) -> Skeleton:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.pytorch_utils import Conv1D

    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    renamings = [step for step in steps if step not in converters]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def target_of(name: str) -> tuple[str, str | None]:
        prefix = model.base_model_prefix
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        return (name, None) if target not in state and name in state else (target, pattern)

    def rename(name: str) -> str:
        target, pattern = target_of(name)
        return target if pattern is None else name

    sources: dict[str, dict[str | None, list[str]]] = {}
    for name in sorted(tensors, key=loading.dot_natural_key):
        target, pattern = target_of(name)
        sources.setdefault(target, {}).setdefault(pattern, []).append(name)
    parameters = {}
    for target in sources.keys() & state.keys():
        found, module = sources[target], model.get_submodule(target.rpartition(".")[0])
        converter = next((by_pattern[pattern] for pattern in found if pattern), None)
        groups = [
            found[key]
            for key in (converter.source_patterns if converter else [None])
            if key in found
        ]
        parameter = _assemble(tuple(state[target].shape), groups, converter, tensors)
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        parameters[target] = parameter._replace(is_transposed=is_transposed)

    ties: dict[str, dict[str, str]] = {}
    for name, first in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        tie = ties.setdefault(first, {})
        for member in (first, name):
            if member in parameters and parameters[member].parts:
                tie[member] = parameters[member].parts[0].name
            else:
                (tie[member],) = loading.revert_weight_conversion(model, {member: state[member]})
    for tie in ties.values():
        for stored in [parameters[member] for member in tie if member in parameters][:1]:
            for member in tie:
                parameters.setdefault(member, stored)
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    is_filled = sources.keys() <= state.keys() and shapes == {n: t.shape for n, t in state.items()}
    return Skeleton(parameters, tuple(ties.values()), rename, is_filled)


def _assemble(
    shape: tuple[int, ...], groups: Sequence[Sequence[str]], converter: Any, tensors: Tensors
) -> Parameter:
    """Follows the steps that only stack and join. A group is the tensors of one pattern."""
    origin, first = [0] * len(shape), tensors[groups[0][0]].shape
    steps = {type(step).__name__: step for step in converter.operations} if converter else {}
    obstacle = Parameter(shape, (), obstacle=" and ".join(steps) or "several names")
    if first == shape and getattr(steps.get("Transpose"), "check_dims", False):
        del steps["Transpose"]
    if not steps:
        is_one = len(groups) == len(groups[0]) == 1
        return Parameter(first, (Part(groups[0][0], (0,) * len(first)),)) if is_one else obstacle
    if list(steps) not in (
        ["MergeModulelist"],
        ["Concatenate"],
        ["MergeModulelist", "Concatenate"],
    ):
        return obstacle
    stack = steps.get("MergeModulelist")
    parts: list[Part] = []
    axis = steps["Concatenate"].dim % len(shape) if "Concatenate" in steps else 0
    for names in groups:
        shapes = {tensors[name].shape for name in names}
        own = (len(names), *min(shapes)) if stack else min(shapes)
        fits = own[:axis] + own[axis + 1 :] == shape[:axis] + shape[axis + 1 :]
        if len(shapes) > 1 or not fits or (stack.dim if stack else len(names) > 1):
            return obstacle
        parts += (Part(name, (origin[0] + n, *origin[1:])) for n, name in enumerate(names))
        origin[axis] += own[axis]
    return Parameter(shape, tuple(parts)) if origin[axis] == shape[axis] else obstacle
