"""transformers finds the files, builds the model and converts the names, all on lazy tensors."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Any, Iterator

from transformers import modeling_utils
from transformers.utils import hub

from lazyload.integrations.patches import Patch, by_name, unpatched
from lazyload.integrations.private_api import PrivateApi, require
from lazyload.integrations.stub_snapshot import download
from lazyload.integrations.weights import Weights
from lazyload.lazy.state_dict import materialize_model

_NAMES = {
    "transformers.modeling_utils:PreTrainedModel._load_pretrained_model": (
        "model", "state_dict", "checkpoint_files", "load_config",
    ),
    "transformers.modeling_utils:LoadStateDictConfig": ("hf_quantizer", "device_map"),
    "transformers.modeling_utils:load_state_dict": ("checkpoint_file", "map_location"),
    "transformers.modeling_utils:is_deepspeed_zero3_enabled": (),
    "transformers.utils.hub:cached_files": ("path_or_repo_id", "filenames", "subfolder"),
}  # fmt: skip
_API = PrivateApi("5.1", "6", "5.27", _NAMES)
_LOAD_MODEL = Patch(modeling_utils.PreTrainedModel, "_load_pretrained_model")
_LOAD_FILE = Patch(modeling_utils, "load_state_dict")
_FIND_FILES = Patch(hub, "cached_files")


@contextmanager
def streaming(weights: Weights) -> Iterator[None]:
    require("transformers", _API)
    with _LOAD_MODEL.applied(by_name(_load_model, weights)), _LOAD_FILE.applied(
        by_name(_load_file, weights)
    ), _FIND_FILES.applied(by_name(_find_files, weights)):
        yield


def _load_file(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    """It looks into the first file for a dtype, where the config has none."""
    if given["map_location"] != "meta" or modeling_utils.is_deepspeed_zero3_enabled():
        return load()
    return weights.open([given["checkpoint_file"]], progress=False)


def _find_files(weights: Weights, find: Any, given: dict[str, Any]) -> Any:
    """A model asks for a file that it will open by itself, as MMS does for a language's adapter."""
    folder = os.path.join(given["path_or_repo_id"], given["subfolder"] or "")
    download(weights.stubs, [os.path.join(folder, name) for name in given["filenames"]])
    return find()


def _load_model(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    model, files, config = given["model"], given["checkpoint_files"], given["load_config"]
    if given["state_dict"] is not None or not files:
        return load()
    lazies = weights.open_for(model, files, config.hf_quantizer, _obstacle(config.device_map))
    if lazies is None:
        with unpatched():
            return load()
    with lazies:
        outcome = load(state_dict=lazies)
        materialize_model(model)
    return outcome


def _obstacle(device_map: dict[str, Any] | None) -> str | None:
    if "disk" in (device_map or {}).values():
        return "offloading to disk"
    return "DeepSpeed's ZeRO-3" if modeling_utils.is_deepspeed_zero3_enabled() else None
