"""What transformers knows of a PreTrainedModel."""

from __future__ import annotations

from contextlib import suppress
from copy import copy, deepcopy
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Collection, Mapping, NamedTuple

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
from lazyload.frameworks.private_api import PrivateApi, require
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
    f"{_MODEL}._from_config": ("config",),
    "transformers.conversion_mapping:get_model_conversion_mapping": ("model",),
    f"{_LOADING}:rename_source_key": ("source_key", "weight_renamings", "weight_converters"),
    f"{_LOADING}:dot_natural_key": (),
    f"{_LOADING}:revert_weight_conversion": ("model", "state_dict"),
    f"{_MODEL}.save_pretrained": ("state_dict", "save_original_format"),
    f"{_LOADING}:WeightConverter": ("source_patterns", "target_patterns", "operations"),
    f"{_LOADING}:WeightConverter.add_tensor": ("target_key", "source_key", "source_pattern"),
    f"{_LOADING}:WeightConverter.convert": ("layer_name", "model", "config"),
}
IS_VERSION_4 = transformers.__version__.startswith("4.")


class Sources(NamedTuple):
    """The stored tensors that version 5 makes one of the model's from."""

    converter: Any  # None if they are only renamed
    patterns: dict[str, Any]  # the converter's, by their names

    def steps(self) -> dict[str, Any]:
        """By the names of their classes."""
        return {type(step).__name__: step for step in getattr(self.converter, "operations", ())}

    def groups(self) -> list[list[str]]:
        """The names that match each pattern, in the converter's order."""
        patterns = self.converter.source_patterns if self.converter else [None]
        groups = ([n for n, own in self.patterns.items() if own == each] for each in patterns)
        return [group for group in groups if group]


def build_on_meta(config: Mapping[str, Any]) -> Transformers | None:
    """None unless transformers 5 itself has the model. A folder's own code is never run."""
    require("transformers", Transformers.apis[-1])
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return None
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(dict(config)))
    classes = [getattr(transformers, name, None) for name in parsed.architectures or ()]
    base = transformers.PreTrainedModel
    classes = [cls for cls in classes if isinstance(cls, type) and issubclass(cls, base)]
    for auto in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM"):
        classes.append(getattr(transformers, f"MODEL_FOR_{auto}_MAPPING").get(type(parsed), None))
    cls = next(filter(None, classes), None)
    with torch.device("meta"):  # eager attention, since a config may name a kernel to download
        return Transformers(cls._from_config(parsed, attn_implementation="eager")) if cls else None


class Transformers(Framework):
    name = "transformers"
    apis = PrivateApi("4.57", "5", "4.57", _NAMES_4), PrivateApi("5.1", "6", "5.27", _NAMES_5)

    def converted(self, saved: Mapping[str, Expression], origin: Origin) -> Tensors:
        if IS_VERSION_4:
            return renamed(saved, self._names_4(saved))
        sources = {n: own for n, own in self.sources(saved).items() if n in self.state}
        names = {old: n for n, own in sources.items() if not own.converter for old in own.patterns}
        groups = {name: own for name, own in sources.items() if own.converter}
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

    def target_of(self, saved: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor in version 5, and the pattern of its converter."""
        from transformers.core_model_loading import rename_source_key

        prefix, state = self.model.base_model_prefix, self.state
        target, pattern = rename_source_key(saved, *self._steps, prefix, state)
        return (saved, None) if target not in state and saved in state else (target, pattern)

    def sources(self, saved: Collection[str]) -> dict[str, Sources]:
        """By the names that version 5 gives them, whether or not the model has those."""
        from transformers.core_model_loading import dot_natural_key

        by_pattern = {pattern: each for each in self._steps[1] for pattern in each.source_patterns}
        found: dict[str, dict[str, Any]] = {}
        for name in sorted(saved, key=dot_natural_key):
            target, pattern = self.target_of(name)
            found.setdefault(target, {})[name] = pattern
        sources = {}
        for target, patterns in found.items():  # what needs no converting comes first
            plain = {name: None for name, pattern in patterns.items() if pattern is None}
            converter = None if plain else by_pattern[next(iter(patterns.values()))]
            sources[target] = Sources(converter, plain or patterns)
        return sources

    def saved_name(self, name: str) -> str:
        """Of a tensor that version 5 saves in one piece."""
        from transformers.core_model_loading import revert_weight_conversion

        (saved,) = revert_weight_conversion(self.model, {name: self.state[name]})
        return str(saved)

    def _names_4(self, saved: Collection[str]) -> dict[str, str]:
        model, prefix, names = self.model, f"{self.model.base_model_prefix}.", {}
        mapping = model._get_key_renaming_mapping(list(saved), model._checkpoint_conversion_mapping)
        for old, new in mapping.items():
            forms = (new, new[len(prefix) :] if new.startswith(prefix) else prefix + new)
            names[old] = next((form for form in forms if form in self.state), old)
        return names

    @cached_property
    def _steps(self) -> tuple[list[Any], list[Any]]:
        """The renamings and the converters of version 5."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        steps = get_model_conversion_mapping(self.model)
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        return [step for step in steps if not isinstance(step, WeightConverter)], converters

    def _convert(
        self, converter: Any, target: str, patterns: dict[str, str], sources: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        converter = deepcopy(converter)
        for name, pattern in patterns.items():
            converter.add_tensor(target, name, pattern, sources[name])
        results = converter.convert(target, model=self.model, config=self.model.config)
        return {name: own[0] if isinstance(own, list) else own for name, own in results.items()}
