"""`--load-format lazyload`. vLLM finds this through an entry point, in each of its processes."""

from __future__ import annotations

import copy
import time
from typing import Any, Iterator

import vllm.config
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from lazyload.api.arguments import parse_reading
from lazyload.api.lazy import lazy_state_dict
from lazyload.api.options import ReadingOptions, SourceOptions, names_in
from lazyload.core.text import listing
from lazyload.errors import UsageError
from lazyload.integrations.private_api import PrivateApi, require
from lazyload.integrations.weights import Weights

FOR_PATH = names_in(SourceOptions)
FOR_VLLM = ("enable_weights_track",)
OPTIONS = (*names_in(ReadingOptions), "path", *FOR_PATH, *FOR_VLLM)
_FINDING = ("subfolder", "revision", "fall_back_to_pt", "allow_patterns_overrides")
_DEFAULT = "vllm.model_executor.model_loader:DefaultModelLoader"
_NAMES = {
    f"{_DEFAULT}._get_weights_iterator": ("source",),
    f"{_DEFAULT}._prepare_weights": _FINDING,
    f"{_DEFAULT}.Source": ("model_or_path", "prefix", *_FINDING),
    f"{_DEFAULT}.counter_before_loading_weights": (),
    f"{_DEFAULT}.load_weights": ("model", "model_config"),
    "vllm.config:get_current_vllm_config_or_none": (),
    "vllm.config:LoadConfig": (
        "load_format", "model_loader_extra_config", "safetensors_load_strategy",
    ),
    "vllm.config:SpeculativeConfig": ("target_model_config",),
}  # fmt: skip
_API = PrivateApi("0.35", "1", "0.35", _NAMES)


def register() -> None:
    register_model_loader("lazyload")(Loader)


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader chooses the files, and its models take their slices."""

    def __init__(self, load_config: Any) -> None:
        require("vllm", _API)
        self._options = options = _checked(load_config.model_loader_extra_config)
        self._weights = Weights(parse_reading(options), options.get("progress"))
        as_default = copy.copy(load_config)
        as_default.load_format = "auto"
        as_default.model_loader_extra_config = {k: options[k] for k in FOR_VLLM if k in options}
        super().__init__(as_default)

    def download_model(self, model_config: Any) -> None:
        if "path" not in self._options:
            super().download_model(model_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        from lazyload.lazy.state_dict import materialize_model
        from lazyload.lazy.tensor import AssigningData

        with AssigningData():
            super().load_weights(model, model_config)
        materialize_model(model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            self._weights.warn_of("torchao's checkpoints")
            yield from super()._get_weights_iterator(source)
            return
        self.counter_before_loading_weights: float = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        if "path" in self._options and _is_the_served_model(source):
            options = {k: value for k, value in self._options.items() if k not in FOR_VLLM}
            state = lazy_state_dict(world_size=1, **options)
        else:
            finding = {name: getattr(source, name) for name in _FINDING}
            state = self._weights.open(
                sorted(self._prepare_weights(source.model_or_path, **finding)[1])
            )
        with state:
            for name in list(state):
                yield source.prefix + name, state.pop(name)  # what is read whole is then freed


def _checked(options: Any) -> dict[str, Any]:
    unknown = [name for name in options if name not in OPTIONS]
    if unknown:
        raise UsageError(
            f"--model-loader-extra-config has {listing(map(str, unknown))}, which lazyload does "
            f"not know. It takes {', '.join(OPTIONS)}."
        )
    stray = [name for name in FOR_PATH if name in options and "path" not in options]
    if stray:
        raise UsageError(
            f"--model-loader-extra-config: {listing(stray)} can be given only with path."
        )
    return dict(options)


def _is_the_served_model(source: Any) -> bool:
    """A draft model, and a model's second source, get the same options but have their own files."""
    config = vllm.config.get_current_vllm_config_or_none()
    if config is None:
        return not source.prefix
    speculative = config.speculative_config
    served = (speculative and speculative.target_model_config) or config.model_config
    return bool(source.model_or_path == served.model and not source.prefix)
