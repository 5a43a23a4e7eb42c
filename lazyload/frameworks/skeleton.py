"""Asks transformers 5 how it would build a config's model from a source's tensors."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any, Mapping

from lazyload.core.text import log
from lazyload.errors import UsageError
from lazyload.export.skeleton import Parameter, Part, Skeleton
from lazyload.quantization.scheme import Tensors

if TYPE_CHECKING:
    from lazyload.frameworks.transformers import Sources, Transformers


def describe_model(config: Mapping[str, Any], tensors: Tensors) -> Skeleton | None:
    """None unless transformers is installed and has the model. Only then is torch imported."""
    if not (config.get("model_type") and importlib.util.find_spec("transformers")):
        return None
    try:
        from lazyload.frameworks.transformers import build_on_meta

        framework = build_on_meta(config)
    except UsageError:
        return None
    except Exception as error:  # each model's code fails in its own way
        log.warning("transformers can't build the model, so only the stored names serve: %r", error)
        return None
    return _describe(framework, tensors) if framework else None


def _describe(framework: Transformers, tensors: Tensors) -> Skeleton:
    from transformers.pytorch_utils import Conv1D

    def rename(name: str) -> str:
        target, pattern = framework.target_of(name)
        return target if pattern is None else name

    model, state, sources = framework.model, framework.state, framework.sources(tensors)
    parameters = {}
    for target in sources.keys() & state.keys():
        module = model.get_submodule(target.rpartition(".")[0])
        parameter = _assemble(tuple(state[target].shape), sources[target], tensors)
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        parameters[target] = parameter._replace(is_transposed=is_transposed)

    ties: dict[str, dict[str, str]] = {}
    for name, first in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        tie = ties.setdefault(first, {})
        for member in (first, name):
            if member in parameters and parameters[member].parts:
                tie[member] = parameters[member].parts[0].name
            else:
                tie[member] = framework.saved_name(member)
    for tie in ties.values():
        for stored in [parameters[member] for member in tie if member in parameters][:1]:
            for member in tie:
                parameters.setdefault(member, stored)
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    is_used = sum(len(sources[n].patterns) for n in sources if n in state) == len(tensors)
    is_filled = is_used and shapes == {name: tensor.shape for name, tensor in state.items()}
    return Skeleton(parameters, tuple(ties.values()), rename, is_filled)


def _assemble(shape: tuple[int, ...], sources: Sources, tensors: Tensors) -> Parameter:
    """Follows the steps that only stack and join."""
    groups, steps = sources.groups(), sources.steps()
    origin, first = [0] * len(shape), tensors[groups[0][0]].shape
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
