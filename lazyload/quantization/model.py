"""A transformers model as compressed-tensors, which transformers and vLLM open."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from lazyload.core.expression import Expression
from lazyload.core.text import name_tensors
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes
from lazyload.quantization import layers
from lazyload.quantization.compressed import COMPRESSED_SCHEMES, GROUP, CompressedScheme
from lazyload.quantization.experts import unfuse_experts
from lazyload.quantization.packed import packed_names
from lazyload.quantization.scheme import Tensors

_WEIGHT = ".weight"
_TAKE_THE_ORIGINAL = "Start from its original."


class QuantizedModel(NamedTuple):
    tensors: dict[str, Expression]
    quantization_config: dict[str, Any]  # for config.json
    left: dict[str, str]  # the layers that stay as they are, each with its reason
    notes: list[str]  # for the user, about those and more


def quantize_model(
    source: str, tensors: Tensors, config: Mapping[str, Any], scheme_name: str
) -> QuantizedModel:
    """`tensors` have their published names, `config` is config.json, and `source` is for errors."""
    scheme = COMPRESSED_SCHEMES[scheme_name]
    refusal = f"{source} can't be quantized to {scheme_name}"
    model_type = _check_model(refusal, tensors, config)
    tensors = unfuse_experts(tensors, model_type)
    weights: dict[str, Expression] = {}
    left: dict[str, str] = {}
    for name, tensor in tensors.items():
        layer = name[: -len(_WEIGHT)] if name.endswith(_WEIGHT) else name
        if len(tensor.shape) == 2 and layer != name:
            reason = layers.reason_to_leave(layer, model_type)
            reason = reason or _obstacle(refusal, scheme, layer, tensors)
            if reason:
                left[layer] = reason
            else:
                weights[layer] = tensor
        elif len(tensor.shape) == 3 and (reason := layers.reason_for_stack(name)):
            left[layer] = reason
    left.update(_incomplete_sets(scheme, weights, left))
    weights = {layer: tensor for layer, tensor in weights.items() if layer not in left}
    _check_choice(refusal, weights, left)

    results: dict[str, Expression] = {}
    for name, tensor in tensors.items():
        is_taken = name.endswith(_WEIGHT) and name[: -len(_WEIGHT)] in weights
        results.update(scheme.apply(name, tensor) if is_taken else {name: tensor})
    ignore = layers.ignore_list(left, weights)
    notes = [f"these layers are not quantized: {_by_reason(left)}"] if left else []
    notes += _transformers_faults(scheme, model_type, weights)
    return QuantizedModel(results, scheme.config_entry(ignore), left, notes)


def _check_model(refusal: str, tensors: Tensors, config: Mapping[str, Any]) -> str:
    """Gives its type."""
    model_type = config.get("model_type")
    if type(model_type) is not str:
        raise CheckpointError(
            f"{refusal}: it has no config.json of a transformers model, in which the scheme must "
            "be written. Pass the folder of that model as --config."
        )
    packed = packed_names(tensors)
    parts = (config, attributes(config.get("text_config")))
    if packed or any(part.get("quantization_config") for part in parts):
        sign = f"it holds {min(packed)!r}" if packed else "config.json has a quantization_config"
        raise CheckpointError(f"{refusal}: it is already quantized ({sign}). {_TAKE_THE_ORIGINAL}")
    if model_type in layers.REARRANGED:
        raise CheckpointError(
            f"{refusal}: transformers rearranges the layers of a {model_type} model as it loads "
            "them, so it would not open the result. Use a tool that runs the model's code."
        )
    return model_type


def _obstacle(refusal: str, scheme: CompressedScheme, layer: str, tensors: Tensors) -> str | None:
    """Why a linear layer must stay. Raises if it should not be passed over."""
    dtype, shape = tensors[layer + _WEIGHT][:2]
    if dtype.kind != "float":
        raise CheckpointError(
            f"{refusal}: {layer + _WEIGHT!r} is already quantized ({dtype}). {_TAKE_THE_ORIGINAL}"
        )
    if dtype.itemsize > 4:
        raise CheckpointError(f"{refusal}: {layer + _WEIGHT!r} is {dtype}. Pass --dtype float32.")
    if f"{layer.rpartition('.')[0]}.in_proj_weight" in tensors:
        return "torch's MultiheadAttention reads the weight itself"
    return None if scheme.takes(shape) and 0 not in shape else f"columns are no multiple of {GROUP}"


def _incomplete_sets(
    scheme: CompressedScheme, weights: Tensors, left: Mapping[str, str]
) -> dict[str, str]:
    """vLLM fuses such a set, so it is quantized as a whole, and no block may lie across a seam."""
    found = {}
    for parent in dict.fromkeys(layer.rpartition(".")[0] for layer in weights):
        for leaves in layers.FUSED_SETS:
            names = [f"{parent}.{leaf}" for leaf in leaves]
            taken = [name for name in names if name in weights]
            if any(name in left for name in names):
                found.update(dict.fromkeys(taken, "vLLM fuses them with a layer that is left"))
            elif any(weights[name].shape[0] % scheme.group[0] for name in taken[:-1]):
                reason = f"vLLM fuses them, and their rows are no multiple of {GROUP}"
                found.update(dict.fromkeys(taken, reason))
    return found


def _check_choice(refusal: str, weights: Tensors, left: Mapping[str, str]) -> None:
    if not weights:
        raise CheckpointError(
            f"{refusal}: no layer of it can be. It has {_by_reason(left) or 'no matrix'}."
        )
    # transformers takes all experts for quantized, whatever `ignore` says.
    has_experts = any(map(layers.EXPERT.fullmatch, weights))
    experts = {
        layer: reason
        for layer, reason in left.items()
        if (layers.EXPERT.fullmatch(layer) and reason != layers.TOWER)
        or (has_experts and reason == layers.FUSED)
    }
    if experts:
        raise CheckpointError(
            f"{refusal}: experts are quantized all together, and these can't be: "
            f"{_by_reason(experts)}. Of the schemes, fp8 takes any shape."
        )


def _transformers_faults(scheme: CompressedScheme, model_type: str, weights: Tensors) -> list[str]:
    """The folder is right in these cases, and other readers take it."""
    if scheme.type == "int" and model_type in layers.NEVER_PACKED:
        what = f"a {model_type} model"
    elif scheme.group[0] > 1 and any(map(layers.EXPERT.fullmatch, weights)):
        what = "most models' experts"
    else:
        return []
    return [f"transformers 5.27 can't open {what} in {scheme.name}. For transformers, choose fp8"]


def _by_reason(left: Mapping[str, str]) -> str:
    names: dict[str, list[str]] = {}
    for layer, reason in left.items():
        names.setdefault(reason, []).append(layer)
    return "; ".join(f"{name_tensors(each)} ({reason})" for reason, each in names.items())
