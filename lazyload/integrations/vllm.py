"""`--load-format lazyload`. vLLM finds this through an entry point, in each of its processes."""

from __future__ import annotations

import copy
import os
import time
from contextlib import contextmanager
from typing import Any, Iterator
from weakref import WeakSet

import vllm.config
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from lazyload.api.arguments import parse_reading
from lazyload.api.lazy import lazy_state_dict
from lazyload.api.options import ReadingOptions, SourceOptions, names_in
from lazyload.core.text import listing
from lazyload.errors import UsageError
from lazyload.frameworks.private_api import PrivateApi, require
from lazyload.integrations.weights import Weights
from lazyload.storage import scheme_of

FOR_PATH = [name for name in names_in(SourceOptions) if name != "rules"]  # JSON holds no Split
FOR_VLLM = ("enable_weights_track",)
OPTIONS = (*names_in(ReadingOptions), "path", *FOR_PATH, *FOR_VLLM)
_FINDING = ("subfolder", "revision", "fall_back_to_pt", "allow_patterns_overrides")
_DEFAULT = "vllm.model_executor.model_loader:DefaultModelLoader"
_NAMES = {
    f"{_DEFAULT}._get_weights_iterator": ("source",),
    f"{_DEFAULT}._prepare_weights": _FINDING,
    f"{_DEFAULT}.Source": ("model_or_path", "prefix", *_FINDING),
    f"{_DEFAULT}.counter_before_loading_weights": (),
    f"{_DEFAULT}.get_all_weights": ("model_config", "model"),
    f"{_DEFAULT}.load_weights": ("model", "model_config"),
    f"{_DEFAULT}.reload_model": ("vllm_config", "model_config", "model"),
    "vllm.config:get_current_vllm_config_or_none": (),
    "vllm.config:LoadConfig": (
        "load_format", "model_loader_extra_config", "safetensors_load_strategy",
    ),
    "vllm.config:ModelConfig": ("model", "model_weights"),
    "vllm.config:SpeculativeConfig": ("target_model_config",),
}  # fmt: skip
_API = PrivateApi("0.35", "1", "0.35", _NAMES)
_marked: WeakSet[Any] = WeakSet()  # the models that have been given the weights of `path`


def register() -> None:
    register_model_loader("lazyload")(Loader)


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader chooses the files, and its models take their slices."""

    def __init__(self, load_config: Any) -> None:
        require("vllm", _API)
        self._options = options = _checked(load_config.model_loader_extra_config)
        self._weights = Weights(parse_reading(options), options.get("progress"), is_strict=True)
        self._path: str | None = None
        self._has_iterated = False
        as_default = copy.copy(load_config)
        as_default.load_format = "auto"
        as_default.model_loader_extra_config = {k: options[k] for k in FOR_VLLM if k in options}
        super().__init__(as_default)

    def download_model(self, model_config: Any) -> None:
        if "path" not in self._options:
            super().download_model(model_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if "path" in self._options:
            _mark(model, model_config)
        with self._streaming_into(model):
            super().load_weights(model, model_config)

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **options: Any) -> None:
        with self._streaming_into(model):
            super().reload_model(vllm_config, model_config, model, **options)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if "path" in self._options:
            self._path = _current_path(self._options["path"], model, model_config)
        return super().get_all_weights(model_config, model)  # type: ignore[no-any-return]

    @contextmanager
    def _streaming_into(self, model: Any) -> Iterator[None]:
        from lazyload.lazy.state_dict import materialize_model
        from lazyload.lazy.tensor import AssigningData

        self._has_iterated = False
        with AssigningData():
            yield
        if not self._has_iterated:
            raise UsageError(
                f"vllm {vllm.__version__} loaded the model without asking lazyload for weights. "
                f"Upgrade lazyload, or run `pip install 'vllm=={_API.tested}.*'`."
            )
        materialize_model(model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        self._has_iterated = True
        from_path = self._path is not None and _is_the_served_model(source)
        if self.load_config.safetensors_load_strategy == "torchao":
            if from_path and self._path != source.model_or_path:
                raise UsageError(
                    "--model-loader-extra-config: path can't be used with torchao's checkpoints. "
                    "Give that checkpoint as the model."
                )
            self._weights.warn_of("torchao's checkpoints")
            yield from super()._get_weights_iterator(source)
            return
        self.counter_before_loading_weights: float = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        if from_path:
            options = {k: value for k, value in self._options.items() if k not in FOR_VLLM}
            state = lazy_state_dict(world_size=1, **{**options, "path": self._path})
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


def _mark(model: Any, model_config: Any) -> None:
    """vLLM reads `model_weights or model`, and a reload from `weights_path` clears the first."""
    if model not in _marked:
        _marked.add(model)
        model_config.model_weights = model_config.model


def _current_path(path: str, model: Any, model_config: Any) -> str | None:
    """`path`, until a reload's `weights_path` replaces it. None for a name on the hub."""
    name = model_config.model
    if model not in _marked and name != model_config.hf_config.name_or_path:
        raise UsageError(
            f"The weights could come from {name} or from --model-loader-extra-config's path, "
            "since another load format started this model. Remove path, or weights_path."
        )
    _mark(model, model_config)
    if model_config.model_weights == name:
        return path
    return name if scheme_of(name) or os.path.exists(name) else None


def _is_the_served_model(source: Any) -> bool:
    """A draft model, and a model's second source, get the same options but have their own files."""
    config = vllm.config.get_current_vllm_config_or_none()
    if config is None:
        return not source.prefix
    speculative = config.speculative_config
    served = (speculative and speculative.target_model_config) or config.model_config
    return bool(source.model_or_path == served.model and not source.prefix)
