"""transformers finds the files, builds the model and converts the names, all on lazy tensors."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from transformers import modeling_utils

from lazyload.integrations.patches import Patch, by_name
from lazyload.integrations.private_api import PrivateApi, require
from lazyload.integrations.weights import Weights
from lazyload.lazy.state_dict import materialize_model

_NAMES = {
    "transformers.modeling_utils:PreTrainedModel._load_pretrained_model": (
        "model", "state_dict", "checkpoint_files", "load_config",
    ),
    "transformers.modeling_utils:LoadStateDictConfig": ("hf_quantizer", "device_map"),
    "transformers.modeling_utils:load_state_dict": ("checkpoint_file", "map_location"),
    "transformers.modeling_utils:is_deepspeed_zero3_enabled": (),
}  # fmt: skip
_API = PrivateApi("5.1", "6", "5.27", _NAMES)
_LOAD_MODEL = Patch(modeling_utils.PreTrainedModel, "_load_pretrained_model")
_LOAD_FILE = Patch(modeling_utils, "load_state_dict")


@contextmanager
def streaming(weights: Weights) -> Iterator[None]:
    require("transformers", _API)
    with _LOAD_MODEL.applied(by_name(_load_model, weights)), _LOAD_FILE.applied(
        by_name(_load_file, weights)
    ):
        yield


def _load_file(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    """It looks into the first file for a dtype, where the config has none."""
    if given["map_location"] != "meta" or modeling_utils.is_deepspeed_zero3_enabled():
        return load()
    return weights.open([given["checkpoint_file"]], progress=False)


def _load_model(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    files, obstacle = given["checkpoint_files"], _obstacle(given["load_config"])
    if obstacle:
        weights.warn_of(obstacle)
    if given["state_dict"] is not None or not files or (obstacle and not weights.are_remote(files)):
        return load()
    if obstacle:
        return load(state_dict=weights.read_whole(files), checkpoint_files=None)
    with weights.open(files) as lazies:
        outcome = load(state_dict=lazies)
        materialize_model(given["model"])
    return outcome


def _obstacle(config: Any) -> str | None:
    if config.hf_quantizer is not None:
        return f"the quantizer {type(config.hf_quantizer).__name__}"
    if "disk" in (config.device_map or {}).values():
        return "offloading to disk"
    return "DeepSpeed's ZeRO-3" if modeling_utils.is_deepspeed_zero3_enabled() else None
