"""diffusers' models. A pipeline loads each of its components through these, or transformers'."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from diffusers.models import model_loading_utils, modeling_utils

from lazyload.integrations.patches import Patch, by_name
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
    "diffusers.models.model_loading_utils:load_state_dict": (),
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
    model, files, obstacle = given["model"], given["resolved_model_file"], _obstacle(given)

    def load_from(state: dict[str, Any]) -> Any:
        if given["state_dict"] is not None:
            model._fix_state_dict_keys_on_load(state)
        return load(state_dict=state)

    if obstacle is None:
        with weights.open(files) as lazies, AssigningData():
            outcome = load_from(lazies)
            materialize_model(model)
        return outcome
    weights.warn_of(obstacle)
    if weights.are_remote(files):
        return load_from(weights.read_whole(files))
    if given["state_dict"] is None:
        return load()
    return load_from(model_loading_utils.load_state_dict(files[0]))


def _obstacle(given: dict[str, Any]) -> str | None:
    if given["hf_quantizer"] is not None:
        return f"the quantizer {type(given['hf_quantizer']).__name__}"
    if given["offload_state_dict"] or "disk" in (given["device_map"] or {}).values():
        return "offloading to disk"
    return None if given.get("tp_shard_specs") is None else "diffusers' tensor parallelism"
