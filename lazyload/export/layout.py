"""The layout that a conversion reads when it is given a config or an adapter."""

from __future__ import annotations

import posixpath
import re
from functools import cached_property
from typing import Any, Callable, Mapping

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Source
from lazyload.core.text import listing, name_tensors
from lazyload.errors import CheckpointError
from lazyload.export.folders import Adapter, ModelFolder, unquantized
from lazyload.export.lora import Merge
from lazyload.export.names import Misfit, OtherNames, fit_names
from lazyload.export.settings import ADAPTER_CONFIG
from lazyload.export.skeleton import HEAD, Skeleton, guess_skeleton
from lazyload.export.wrapped import base_names
from lazyload.formats.payload import Shard
from lazyload.layouts.base import Layout
from lazyload.layouts.corrections import (
    DTYPE_KEYS,
    HF_CONFIG,
    NAMED_WEIGHTS,
    encode_json,
    with_dtype,
)
from lazyload.layouts.huggingface import HuggingFace, files, splits
from lazyload.layouts.huggingface.attention import text_settings
from lazyload.layouts.parts import not_the_whole
from lazyload.planning.catalog import Catalog
from lazyload.planning.specs import Target
from lazyload.quantization.experts import unfuse_experts
from lazyload.quantization.packed import packed_names
from lazyload.quantization.scheme import Tensors
from lazyload.rules import Rule, RuleTable
from lazyload.storage.local import LOCAL

# Asks the framework about a config's model. It imports torch.
Describe = Callable[[Mapping[str, Any], Tensors], "Skeleton | None"]

_TOKENIZER = (
    r"tokenizer(_config)?\.json|(added_tokens|special_tokens_map)\.json|chat_template\.jinja"
    r"|additional_chat_templates/.*"
)
_OLD_TEMPLATE = "chat_template.json"  # a processor prefers it to chat_template.jinja
_TUNED_FILES = ("tokenizer_config.json", "chat_template.jinja", "generation_config.json")
# vLLM looks for these where the config names no quantization.
_QUANTIZER_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class Exported(Layout):
    """The source's tensors, whole, chosen and renamed. Any degree is cut from them afterwards."""

    def __init__(self, source: Catalog) -> None:
        inner = source.layout
        if inner.is_part or (inner.lone_degree or 1) > 1:
            raise not_the_whole(inner.name)
        super().__init__(inner.folder, inner.query)
        self.name, self.family, self.tag = inner.name, inner.family, inner.tag
        self.root, self.config_folders = inner.root, inner.config_folders
        self.stem, self.index_file, self.notes = inner.stem, inner.index_file, inner.notes
        self._source, self._files = source, [f for s in inner.all_shards() for f in s.files]
        self._tensors = {n: spec.tensor for n, spec in source.specs(0, Target(1)).items()}
        self._stored = source.stored_names(inner.shard(0).tensors) or {n: n for n in self._tensors}
        self._changes: dict[str, Any] = {}  # to the config
        self._model: ModelFolder | None = None
        self._adapter: Adapter | None = None

    def take_base(self, adapter: Adapter | None) -> None:
        """Leaves out the source's own adapter, whether it lies among its tensors or beside them."""
        names, own = base_names(self.name, self._tensors, adapter), self.config_file(ADAPTER_CONFIG)
        if names:
            self._rename(names)
            self.notes.append("it holds peft's layers, so only the base's weights are taken")
        elif own and not (adapter and _is_same(own.name, adapter.settings.source)):
            self.notes.append(
                f"the adapter of {own.name} is neither merged nor copied. To merge it, pass its "
                "folder as --adapter"
            )

    def take_config(self, model: ModelFolder, describe: Describe) -> None:
        self._refuse_quantized("--config")
        if any(".experts.0." in name for name in model.reference):
            self._tensors = unfuse_experts(self._tensors, model.config["model_type"])
        names = self._fit(model, describe)
        if not model.reference:
            self.notes.append(
                f"{model.folder.path} lists no weights, so the names were not compared with the "
                "model's, only some shapes with its config"
            )
        if model.reference:  # its files hold tied tensors once
            held = {self._tensors[old] for new, old in names.items() if new in model.reference}
            names = {
                n: o
                for n, o in names.items()
                if n in model.reference or self._tensors[o] not in held
            }
            if HEAD in names and HEAD not in model.reference:
                self.notes.append(
                    "the head is stored apart from the embeddings, so it is kept. If they were "
                    f"tied in training, --exclude {self._stored[names[HEAD]]} saves its space. If "
                    "not, set tie_word_embeddings to false, or vLLM will pass it over"
                )
        self._rename(names)
        self._note_replaced(model)
        self.family, self.stem, self.index_file = HuggingFace.family, "", ""
        self.root, self.config_folders, self._model = model.folder, [model.folder], model
        self.inputs = [*self.inputs, *model.paths]
        self.recipe = [*self.recipe, model.config, names]

    def merge(self, adapter: Adapter, describe: Describe) -> None:
        self._refuse_quantized("--adapter")
        config, before = self.settings(HF_CONFIG), self._tensors
        text = text_settings(config)
        skeleton = describe(config, before) or guess_skeleton(before, text)
        merge = Merge(self.name, dict(before), skeleton, adapter.settings)
        merge.run(adapter.weights.tensors)
        self._tensors, self._adapter = merge.tensors, adapter
        self._resize(before, text.get("vocab_size"))
        if merge.is_untied:
            self._changes["tie_word_embeddings"] = False
        if merge.tied_changes:
            self.notes.append(
                "the embeddings and the head are tied, so as in peft's merge, the adapter of "
                f"{name_tensors(sorted(merge.tied_changes))} changes both. The merged model's "
                "outputs then differ from those of the adapter in training"
            )
        self._files += adapter.weights.files
        self.inputs = [*self.inputs, *adapter.paths]
        places = sorted(skeleton.parameters.items()), skeleton.ties
        self.recipe = [*self.recipe, adapter.settings.values, config, places]

    def read_shard(self, index: int) -> Shard:
        probe = self._source.layout.probe
        return Shard(self._tensors, self._files, probe.key, probe.others, probe.passed_over)

    def rule_for(self, name: str) -> Rule | None:
        return self._source.rule_for(self._stored.get(name, name)) or super().rule_for(name)

    def rule_table(self) -> RuleTable:
        return splits.rules(self) if self.family == HuggingFace.family else {}

    def rule_warnings(self) -> dict[str, list[str]]:
        warnings, given = self._source.layout.rule_warnings(), self._source.rules.first_match
        return {text: names for text, names in warnings.items() if not all(map(given, names))}

    def is_linear(self, name: str) -> bool:
        is_known = self._model is not None and super().is_linear(name)
        return is_known or self._source.layout.is_linear(self._stored.get(name, name))

    def settings(self, name: str) -> dict[str, Any]:
        given = super().settings(name)
        if name != HF_CONFIG or not given:
            return given
        config = _changed(given, self._changes)
        if self._model:  # it describes other weights than these
            config = with_dtype(unquantized(config), self._main_dtype)
            config.pop(NAMED_WEIGHTS, None)
            if config.keys().isdisjoint(DTYPE_KEYS):
                config["torch_dtype"] = self._main_dtype.name
        return config

    def correct_configs(
        self, found: Mapping[str, Source], world_size: int, dtype: DType | None
    ) -> dict[str, Source | bytes]:
        """transformers would apply an adapter that lay beside the merged weights once more."""
        kept = {
            name: source
            for name, source in found.items()
            if name != ADAPTER_CONFIG and not name.startswith(f"{files.ADAPTER}.")
        }
        if self._model:
            kept = {name: source for name, source in kept.items() if name not in _QUANTIZER_FILES}
        if self._adapter and self._adapter.tokenizer:  # a mix of two would be neither
            kept = {n: s for n, s in kept.items() if not re.fullmatch(_TOKENIZER, n)}
            kept.update(self._adapter.tokenizer)
            if "chat_template.jinja" in kept and _OLD_TEMPLATE not in self._adapter.tokenizer:
                kept.pop(_OLD_TEMPLATE, None)
        correct = super().correct_configs if self._model else self._source.layout.correct_configs
        corrected = correct(kept, world_size, dtype)
        if HF_CONFIG in corrected and (self._model or self._changes):
            config = {k: v for k, v in self.settings(HF_CONFIG).items() if k != NAMED_WEIGHTS}
            corrected[HF_CONFIG] = encode_json(with_dtype(config, dtype) if dtype else config)
        return corrected

    @cached_property
    def _main_dtype(self) -> DType:
        nbytes: dict[DType, int] = {}
        for dtype, _, own, *_ in self._tensors.values():
            nbytes[dtype] = nbytes.get(dtype, 0) + (own if dtype.kind == "float" else 0)
        return max(nbytes, key=nbytes.__getitem__)

    def _rename(self, names: Mapping[str, str]) -> None:
        self._tensors = {new: self._tensors[old] for new, old in names.items()}
        self._stored = {new: self._stored.get(old, old) for new, old in names.items()}

    def _note_replaced(self, model: ModelFolder) -> None:
        """Training may have changed the chat template, or the tokens that end a reply."""
        own = [source.name for source in map(self.config_file, _TUNED_FILES) if source]
        if own and not _is_same(model.folder.path, posixpath.dirname(own[0])):
            self.notes.append(
                f"the files of {model.folder.path} replace {listing(own)}. If training changed "
                "those, put them in the folder that --config names"
            )

    def _fit(self, model: ModelFolder, describe: Describe) -> dict[str, str]:
        """The framework is asked only where the answer would otherwise be no."""
        try:
            return fit_names(self._tensors, model.config, model.reference)
        except Misfit as fault:
            if isinstance(fault, OtherNames):
                tensors = {new: self._tensors[old] for new, old in fault.names.items()}
                skeleton = describe(model.config, tensors)
                if skeleton and skeleton.is_filled:
                    return fault.names
            raise CheckpointError(
                f"{self.name} does not fit the model in {model.folder.path}: {fault}. Pass the "
                "config of the model that was trained, or mend the names with --rename, --exclude "
                "or --key."
            ) from None

    def _resize(self, before: Tensors, vocabulary: object) -> None:
        """An adapter may bring embeddings with more tokens, or fewer. No other shape may change."""
        changed = [n for n, t in before.items() if t.shape != self._tensors[n].shape]
        untied = [n for n in self._tensors if n not in before]
        changed += (n for n in untied if self._tensors[n].shape[0] != vocabulary)
        if not changed:
            return
        rows = {self._tensors[name].shape[0] for name in changed}
        old = {before[name].shape[0] for name in changed if name in before}
        stale = [
            name
            for name, tensor in self._tensors.items()
            if name not in changed and tensor.shape[:1] == (vocabulary,) and _is_by_token(name)
        ]
        if len(rows) > 1 or stale or old != {vocabulary}:
            lacking = f", but not {name_tensors(stale)}" if stale else ""
            raise CheckpointError(
                f"{self.name}: the adapter gives {name_tensors(changed)} another number of rows"
                f"{lacking}. Only a vocabulary may be resized, and the adapter must hold all of "
                "it: save it with save_embedding_layers=True, or pass the model that it was "
                "trained on."
            )
        self._changes["vocab_size"] = rows.pop()

    def _refuse_quantized(self, option: str) -> None:
        scales = packed_names(self._tensors)
        if scales:
            raise CheckpointError(
                f"{self.name} is quantized (it holds {name_tensors(sorted(scales)[:1])}), and "
                f"{option} needs floats. Pass the model that was quantized, with --quantize."
            )


def _is_same(path: str, other: str) -> bool:
    return LOCAL.resolve(path) == LOCAL.resolve(other)


def _is_by_token(name: str) -> bool:
    """Another layer may be as high as the vocabulary by chance, but those have a number."""
    return not re.search(r"\.[0-9]+\.", name)


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A model with towers has the language model's settings in `text_config`, or in both."""
    text = config.get("text_config")
    if not (isinstance(text, dict) and changes):
        return {**config, **changes}
    outer = {key: value for key, value in changes.items() if key in config or key != "vocab_size"}
    return {**config, **outer, "text_config": {**text, **changes}}
