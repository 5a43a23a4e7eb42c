"""What transformers knows of a PreTrainedModel."""

from __future__ import annotations

from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Collection, Mapping

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from lazyload.core.dtypes import FLOAT16, DType
from lazyload.core.expression import Expression
from lazyload.errors import CheckpointError, UsageError
from lazyload.frameworks.base import (
    Framework,
    Origin,
    Published,
    Tensors,
    default_shard_size,
    renamed,
)
from lazyload.frameworks.conversions import convert_lazily
from lazyload.frameworks.private_api import PrivateApi
from lazyload.frameworks.wrappers import stand_in

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_LOADING = "transformers.core_model_loading"
_NAMES_4 = {
    f"{_MODEL}._init_weights": ("module",),
    f"{_MODEL}._adjust_missing_and_unexpected_keys": ("missing_keys", "unexpected_keys"),
    f"{_MODEL}._checkpoint_conversion_mapping": (),
    f"{_MODEL}._get_key_renaming_mapping": ("checkpoint_keys", "key_mapping"),
}
_NAMES_5 = {
    f"{_MODEL}._init_weights": ("module",),
    f"{_MODEL}._adjust_missing_and_unexpected_keys": ("loading_info",),
    "transformers.conversion_mapping:get_model_conversion_mapping": ("model",),
    f"{_LOADING}:rename_source_key": ("source_key", "weight_renamings", "weight_converters"),
    f"{_LOADING}:dot_natural_key": (),
    f"{_LOADING}:revert_weight_conversion": ("model", "state_dict"),
    f"{_MODEL}.save_pretrained": ("state_dict", "save_original_format"),
    f"{_LOADING}:WeightConverter.add_tensor": ("target_key", "source_key", "source_pattern"),
    f"{_LOADING}:WeightConverter.convert": ("layer_name", "model", "config"),
}
IS_VERSION_4 = transformers.__version__.startswith("4.")


class Transformers(Framework):
    name = "transformers"
    apis = PrivateApi("4.57", "5", "4.57", _NAMES_4), PrivateApi("5.1", "6", "5.27", _NAMES_5)

    def converted(self, saved: Mapping[str, Expression], origin: Origin) -> Tensors:
        if IS_VERSION_4:
            return renamed(saved, self._names_4(saved))
        names, groups = self._names_5(saved)
        results: Tensors = {}
        rest = dict(saved)
        for target, (converter, patterns) in groups.items():
            convert = partial(self._convert, converter, target, patterns)
            try:
                results.update(convert_lazily(convert, {n: saved[n] for n in patterns}, origin))
            except CheckpointError:
                raise
            except Exception:  # parts are missing or misshapen, and will be reported as such
                continue
            for name in patterns:
                del rest[name]
        both = renamed(rest, names)
        return dict(saved) if both.keys() & results.keys() else {**both, **results}

    def ignored(self, missing: list[str], unexpected: list[str]) -> set[str]:
        adjust = self.model._adjust_missing_and_unexpected_keys
        left = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        if IS_VERSION_4:
            left.missing_keys, left.unexpected_keys = adjust(missing, unexpected, False)
        else:
            adjust(left)
        return {*missing, *unexpected}.difference(left.missing_keys, left.unexpected_keys)

    def head_in(self, saved: Collection[str], unexpected: list[str]) -> list[str]:
        """A base model, such as AutoModel's, takes what lies under its prefix."""
        prefix = f"{self.model.base_model_prefix}."
        if self.model.base_model is not self.model or not any(n.startswith(prefix) for n in saved):
            return []
        return [name for name in unexpected if not name.startswith(prefix)]

    def growing(self, tensors: Tensors) -> list[str]:
        state = self.state
        misfits = [n for n in state if n in tensors and tensors[n].shape != state[n].shape]
        tables: list[Any] = []
        with suppress(NotImplementedError, AttributeError):  # it has no vocabulary
            tables = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        weights = {id(t.weight) for t in tables if isinstance(t, (nn.Embedding, nn.Linear))}
        rows = {(tensors[n].shape[:1], len(state[n])) for n in misfits if id(state[n]) in weights}
        if len(rows) != 1:
            return []
        ((old, new),) = rows

        def grows(stored: Any, own: Any) -> bool:
            lengths = {(a, b) for a, b in zip(stored, own) if a != b}
            return len(stored) == len(own) and lengths == {(*old, new)} and old[0] < new

        vocabulary = [n for n in misfits if id(state[n]) in weights or n.endswith("bias")]
        return [name for name in vocabulary if grows(tensors[name].shape, state[name].shape)]

    def initialize(self, path: list[nn.Module]) -> None:
        """A model initialises each module inside it, and may reach into that module's children."""
        for end in range(len(path), 0, -1):
            models = [m for m in path[:end] if isinstance(m, transformers.PreTrainedModel)]
            models[-1]._init_weights(path[end - 1])

    def build_again(self) -> nn.Module:
        return type(self.model)(deepcopy(self.model.config))  # type: ignore[no-any-return]

    def quantized_state(self) -> tuple[Mapping[str, Any] | None, Mapping[str, str]]:
        quantizer = vars(self.model).get("hf_quantizer")
        if not hasattr(quantizer, "get_state_dict_and_metadata") or "peft_config" in vars(
            self.model
        ):
            return None, {}
        for_safetensors = [True] if IS_VERSION_4 else []
        if not quantizer.is_serializable(*for_safetensors):
            raise UsageError(f"transformers can't save a model with a {type(quantizer).__name__}.")
        return quantizer.get_state_dict_and_metadata(self.model, *for_safetensors)  # type: ignore[no-any-return]

    def kept_wide(self, dtype: DType) -> Collection[str]:
        lists = [
            "_keep_in_fp32_modules_strict",
            *(["_keep_in_fp32_modules"] if dtype is FLOAT16 else []),
        ]
        return [module for name in lists for module in getattr(self.model, name, None) or ()]

    def publish(
        self, tensors: dict[str, torch.Tensor], ties: Mapping[str, str], folder: Path
    ) -> Published:
        """A stand-in saves a number in place of each tensor, which shows what it keeps, and how."""
        if not IS_VERSION_4:
            self.check()
        names, model = list(tensors), stand_in(self.model)
        numbers = {name: torch.tensor([n], device="cpu") for n, name in enumerate(names)}
        for key in ("config", "generation_config"):
            vars(model)[key] = copy(vars(model).get(key))
        vars(model.config).pop("distributed_config", None)  # with it, ranks would gather and wait
        vars(model).pop("hf_device_map", None)
        vars(model).update(hf_quantizer=None, _tp_size=None, should_save_on_this_rank=bool)
        how = {"safe_serialization": True} if IS_VERSION_4 else {"save_original_format": False}
        model.save_pretrained(folder, state_dict={n: numbers[ties[n]] for n in names}, **how)
        paths = list(folder.glob("*.safetensors"))
        if len(paths) != 1:
            raise UsageError(
                f"A {type(model).__name__} has a way of its own to write its weights, which "
                "lazyload can't follow. Nothing was saved. Use its save_pretrained, or name a file."
            )
        (path,) = paths
        kept = sorted((int(number), name) for name, number in load_file(path).items())
        path.unlink()
        saved = {name: tensors[names[number]] for number, name in kept}
        if not IS_VERSION_4 and path.stem == "model":
            from transformers.core_model_loading import revert_weight_conversion

            saved = revert_weight_conversion(model, saved)
        size = default_shard_size(transformers.PreTrainedModel)
        return Published(path.stem, {"": saved}, size, {"total_parameters": model.num_parameters()})

    def _names_4(self, saved: Collection[str]) -> dict[str, str]:
        model, prefix, names = self.model, f"{self.model.base_model_prefix}.", {}
        mapping = model._get_key_renaming_mapping(list(saved), model._checkpoint_conversion_mapping)
        for old, new in mapping.items():
            forms = (new, new[len(prefix) :] if new.startswith(prefix) else prefix + new)
            names[old] = next((form for form in forms if form in self.state), old)
        return names

    def _names_5(self, saved: Collection[str]) -> tuple[dict[str, str], dict[str, Any]]:
        """The new names, and for each converted tensor its converter and its sources' patterns."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        steps, state = get_model_conversion_mapping(self.model), self.state
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        renamings = [step for step in steps if not isinstance(step, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self.model.base_model_prefix
        names: dict[str, str] = {}
        groups: dict[str, Any] = {}
        for name in sorted(saved, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
            if target in state and pattern is None:
                names[name] = target
            elif target in state:
                groups.setdefault(target, (by_pattern[pattern], {}))[1][name] = pattern
        return names, groups

    def _convert(
        self, converter: Any, target: str, patterns: dict[str, str], sources: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        converter = deepcopy(converter)
        for name, pattern in patterns.items():
            converter.add_tensor(target, name, pattern, sources[name])
        results = converter.convert(target, model=self.model, config=self.model.config)
        return {name: own[0] if isinstance(own, list) else own for name, own in results.items()}
