"""diffusers' models. A pipeline loads each of its components through these, or transformers'."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from diffusers.models import modeling_utils

from lazyload.integrations.patches import Patch, by_name, unpatched
from lazyload.integrations.private_api import PrivateApi, require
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
_LOAD_MODEL = Patch(modeling_utils.ModelMixin, "_load_pretrained_model")
_LOAD_FILE = Patch(modeling_utils, "load_state_dict")


@contextmanager
def streaming(weights: Weights) -> Iterator[None]:
    require("diffusers", *_APIS)
    with _LOAD_MODEL.applied(by_name(_load_model, weights)), _LOAD_FILE.applied(
        by_name(_load_file, weights)
    ):
        yield


def _load_file(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    """A model of one file takes its names from here. `_load_model` opens it for its values."""
    return weights.open([given["checkpoint_file"]], progress=False)


def _load_model(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    model, files = given["model"], given["resolved_model_file"]
    is_one_file = given["state_dict"] is not None

    def load_from(state: dict[str, Any]) -> Any:
        if is_one_file:
            model._fix_state_dict_keys_on_load(state)
        return load(state_dict=state)

    lazies = weights.open_for(model, files, given["hf_quantizer"], _obstacle(given))
    if lazies is None:
        with unpatched():
            return load_from(modeling_utils.load_state_dict(files[0])) if is_one_file else load()
    with lazies, AssigningData():
        outcome = load_from(lazies)
        materialize_model(model)
    return outcome


def _obstacle(given: dict[str, Any]) -> str | None:
    if given["offload_state_dict"] or "disk" in (given["device_map"] or {}).values():
        return "offloading to disk"
    return None if given.get("tp_shard_specs") is None else "diffusers' tensor parallelism"
