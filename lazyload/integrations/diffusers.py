"""diffusers' models. A pipeline loads each of its components through these, or transformers'."""

from __future__ import annotations

from typing import Any

from diffusers.models import modeling_utils

from lazyload.core.patches import Patch, unpatched
from lazyload.frameworks.private_api import PrivateApi
from lazyload.integrations.loader import Loader
from lazyload.integrations.weights import Weights
from lazyload.lazy.state_dict import materialize_model
from lazyload.lazy.tensor import AssigningData

_LOADER = "diffusers.models.modeling_utils:ModelMixin._load_pretrained_model"
_NAMES = {
    _LOADER: (
        "model", "state_dict", "resolved_model_file", "hf_quantizer", "device_map",
        "offload_state_dict",
    ),
    "diffusers.models.modeling_utils:ModelMixin._fix_state_dict_keys_on_load": (),
    "diffusers.models.modeling_utils:load_state_dict": ("checkpoint_file",),
}  # fmt: skip
_APIS = (
    PrivateApi("0.36", "0.43", "0.36", _NAMES),
    PrivateApi("0.43", "1", "0.43", {**_NAMES, _LOADER: (*_NAMES[_LOADER], "tp_shard_specs")}),
)


def _load_file(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    """A model of one file takes its names from here. `_load_model` opens it for its values."""
    lazies = weights.peek(given["checkpoint_file"])
    with unpatched():
        return load() if lazies is None else lazies


def _load_model(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    model, files = given["model"], given["resolved_model_file"]
    is_one_file = given["state_dict"] is not None

    def load_from(state: dict[str, Any]) -> Any:
        if is_one_file:
            model._fix_state_dict_keys_on_load(state)
        return load(state_dict=state)

    lazies = weights.open_for(
        model, files, given["hf_quantizer"], given["device_map"], _obstacle(given)
    )
    if lazies is None:
        with unpatched():
            return load_from(modeling_utils.load_state_dict(files[0])) if is_one_file else load()
    with lazies, AssigningData():
        outcome = load_from(lazies)
        materialize_model(model)
    return outcome


def _obstacle(given: dict[str, Any]) -> str | None:
    if given["offload_state_dict"]:
        return "offloading to disk"
    return None if given.get("tp_shard_specs") is None else "diffusers' tensor parallelism"


_PATCHES = {
    Patch(modeling_utils.ModelMixin, "_load_pretrained_model"): _load_model,
    Patch(modeling_utils, "load_state_dict"): _load_file,
}
_FROM_PRETRAINED = Patch(modeling_utils.ModelMixin, "from_pretrained")
streaming = Loader("diffusers", _APIS, _FROM_PRETRAINED, lambda _: _PATCHES).streaming
