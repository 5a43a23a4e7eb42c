"""transformers finds the files, builds the model and converts the names, all on lazy tensors."""

from __future__ import annotations

import ctypes
import os
from contextlib import contextmanager, nullcontext
from itertools import product
from types import SimpleNamespace
from typing import Any, ContextManager, Iterator, Mapping

import torch
from transformers import modeling_utils
from transformers.utils import hub

from lazyload.core.limits import MIB
from lazyload.core.patches import Patch, Replacement, by_name, patch_of, unpatched
from lazyload.formats import open_file
from lazyload.frameworks.private_api import PrivateApi
from lazyload.integrations.loader import Loader
from lazyload.integrations.stub_snapshot import download
from lazyload.integrations.weights import Weights
from lazyload.lazy.state_dict import materialize_model
from lazyload.lazy.tensor import AssigningData, LazyTensor

_LOADER = "transformers.modeling_utils:PreTrainedModel._load_pretrained_model"
_WEIGHTS, _OPTIONS = ("model", "state_dict", "checkpoint_files"), ("hf_quantizer", "device_map")
_CONVERSIONS = "transformers.core_model_loading"
_NAMES = {
    "transformers.modeling_utils:load_state_dict": ("checkpoint_file", "map_location"),
    "transformers.modeling_utils:is_deepspeed_zero3_enabled": (),
    "transformers.utils.hub:cached_files": ("path_or_repo_id", "filenames", "subfolder"),
}
_NAMES_4 = {_LOADER: (*_WEIGHTS, *_OPTIONS), "transformers.modeling_utils:safe_open": ("filename",)}
_NAMES_5 = {
    _LOADER: (*_WEIGHTS, "load_config"),
    "transformers.modeling_utils:LoadStateDictConfig": _OPTIONS,
    f"{_CONVERSIONS}:WeightTransform.materialize_tensors": (),
}
_VERSION_4 = PrivateApi("4.57", "5", "4.57", {**_NAMES, **_NAMES_4})
_VERSION_5 = PrivateApi("5.1", "6", "5.27", {**_NAMES, **_NAMES_5})

# In version 5, these give the same model from lazy tensors. Each with whether its files are
# quantized already.
_STREAMED_QUANTIZERS = {
    ("CompressedTensorsHfQuantizer", True),
    ("FineGrainedFP8HfQuantizer", True),
    *product(("Bnb4BitHfQuantizer", "Bnb8BitHfQuantizer", "TorchAoHfQuantizer"), (True, False)),
}
TRIM_BYTES = 32 * MIB  # of weights. After each trim, the scratch must be faulted in again.
_TRIM_HEAP = getattr(ctypes.CDLL(None), "malloc_trim", None)

_FROM_PRETRAINED = Patch(modeling_utils.PreTrainedModel, "from_pretrained")
_LOAD_MODEL = Patch(modeling_utils.PreTrainedModel, "_load_pretrained_model")
_LOAD_FILE = Patch(modeling_utils, "load_state_dict")
_OPEN_FILE = Patch(modeling_utils, "safe_open")
_FIND_FILES = Patch(hub, "cached_files")


@contextmanager
def streaming(weights: Weights) -> Iterator[None]:
    loader = Loader("transformers", (_VERSION_4, _VERSION_5), _FROM_PRETRAINED, _patches)
    # Only strict weights have stubs. A subclass may look for files after its base has loaded.
    finding = _FIND_FILES.applied(by_name(_find_files, weights))
    with loader.streaming(weights), finding if weights.is_strict else nullcontext():
        yield


def _patches(api: PrivateApi) -> Mapping[Patch, Replacement]:
    if api is _VERSION_4:
        return {_LOAD_MODEL: _load_model_4, _LOAD_FILE: _load_file, _OPEN_FILE: _open_file}
    from transformers.core_model_loading import WeightTransform

    collect = patch_of(WeightTransform, "materialize_tensors")
    return {_LOAD_MODEL: _load_model_5, _LOAD_FILE: _load_file, collect: _Collector()}


def _find_files(weights: Weights, find: Any, given: dict[str, Any]) -> Any:
    """A model asks for a file that it will open by itself, as MMS does for a language's adapter."""
    folder = os.path.join(given["path_or_repo_id"], given["subfolder"] or "")
    download(weights.stubs, [os.path.join(folder, name) for name in given["filenames"]])
    return find()


def _open_file(weights: Weights, safe_open: Any, given: dict[str, Any]) -> Any:
    """Version 4 asks a model's only file which framework saved it."""
    if given["filename"] not in weights.stubs:
        with unpatched():
            return safe_open()
    folder, name = weights.stubs[given["filename"]]
    metadata = open_file(folder.file(name)).annotations or None
    return nullcontext(SimpleNamespace(metadata=lambda: metadata))


def _load_file(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    """It looks into the first file for a dtype, where the config has none."""
    lazies = weights.peek(given["checkpoint_file"]) if given["map_location"] == "meta" else None
    with unpatched():
        return load() if lazies is None else lazies


def _load_model_4(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    with AssigningData():
        return _load_model(weights, load, given, given["hf_quantizer"], given["device_map"], False)


def _load_model_5(weights: Weights, load: Any, given: dict[str, Any]) -> Any:
    config = given["load_config"]
    quantizer = config.hf_quantizer
    kind = type(quantizer).__name__, bool(quantizer and quantizer.pre_quantized)
    streams = kind in _STREAMED_QUANTIZERS
    return _load_model(weights, load, given, quantizer, config.device_map, streams)


class _Collector:
    """A quantizer's kernels and tensor classes need real memory, which lasts only for its step."""

    def __init__(self) -> None:
        self._untrimmed_bytes = 0

    def __call__(self, weights: Weights, collect: Any, given: dict[str, Any]) -> Any:
        transform, tensors = given["self"], collect()
        steps = [*getattr(transform, "operations", ()), transform.quantization_operation]
        if all(type(step).__module__ == _CONVERSIONS for step in steps if step is not None):
            return tensors
        # The scratch of earlier steps lies between the weights, where glibc would keep it.
        if _TRIM_HEAP and self._untrimmed_bytes >= TRIM_BYTES:
            _TRIM_HEAP(0)
            self._untrimmed_bytes = 0
        self._untrimmed_bytes += sum(tensor.nbytes for own in tensors.values() for tensor in own)
        return {key: list(map(_read, own)) for key, own in tensors.items()}


def _read(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, since the state dict would keep a tensor that became real in place."""
    return torch.empty_like(tensor).copy_(tensor) if type(tensor) is LazyTensor else tensor


def _load_model(
    weights: Weights,
    load: Any,
    given: dict[str, Any],
    quantizer: Any,
    device_map: Any,
    streams_quantizer: bool,
) -> Any:
    model, files = given["model"], given["checkpoint_files"]
    state = given["state_dict"]
    block: ContextManager[Any] = nullcontext()
    if state is None and files:
        obstacle = "DeepSpeed's ZeRO-3" if modeling_utils.is_deepspeed_zero3_enabled() else None
        state = weights.open_for(model, files, quantizer, device_map, obstacle, streams_quantizer)
        block = unpatched() if state is None else state
    weights.was_asked |= not files  # the caller gave the tensors, which may be lazy too
    with block:
        outcome = load(state_dict=state)
        materialize_model(model)
    return outcome
