"""What a peft adapter's config says about merging it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import isfinite, sqrt
from typing import Any, Mapping

from lazyload.core.text import listing
from lazyload.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
USE_PEFT = "Merge it with peft's merge_and_unload, and convert the result."

# They bear on training alone, or the adapter's tensors show all that they did.
_IRRELEVANT = re.compile(
    r"auto_mapping|base_model_name_or_path|revision|task_type|inference_mode|lora_dropout|bias"
    r"|lora_bias|(target|exclude)_modules|layers_(to_transform|pattern)|merge_weights"
    r"|megatron_core|qalora_group_size|(runtime|eva|corda|astra|loftq|lora_ga|velora)_config"
)
_NUMBER, _NOTHING = (int, float), type(None)
_TYPES: dict[str, tuple[type, ...]] = {
    "peft_type": (str,),
    "peft_version": (str, _NOTHING),
    "r": _NUMBER,
    "lora_alpha": _NUMBER,
    "rank_pattern": (dict, _NOTHING),
    "alpha_pattern": (dict, _NOTHING),
    "init_lora_weights": (bool, str),
    "modules_to_save": (list, _NOTHING),
    "target_parameters": (list, _NOTHING),
    "trainable_token_indices": (list, dict, _NOTHING),
    "use_rslora": (bool, _NOTHING),
    "use_dora": (bool, _NOTHING),
    "fan_in_fan_out": (bool, _NOTHING),
    "ensure_weight_tying": (bool, _NOTHING),
}
# The others take their first factors out of the base's weights, which peft does again at a load.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Settings:
    source: str
    values: Mapping[str, Any]

    def is_set(self, key: str) -> bool:
        return bool(self.values.get(key))

    def rank(self, layer: str) -> float:
        return self._by_pattern("rank_pattern", "r", layer)

    def scale(self, layer: str) -> float:
        rank, alpha = self.rank(layer), self._by_pattern("alpha_pattern", "lora_alpha", layer)
        return alpha / (sqrt(rank) if self.is_set("use_rslora") else rank)

    def is_saved_whole(self, name: str) -> bool:
        """Whether peft trained a copy of a module that holds this tensor."""
        return any(f"{module}." in name for module in self.values.get("modules_to_save") or ())

    def targets_parameter(self, name: str) -> bool:
        targets = self.values.get("target_parameters") or ()
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def token_indices(self, layer: str) -> object:
        indices = self.values.get("trainable_token_indices")
        if not isinstance(indices, dict):
            return indices
        return next((own for ending, own in indices.items() if layer.endswith(ending)), None)

    def is_older_than(self, major: int, minor: int) -> bool:
        numbers = re.findall(r"[0-9]{1,9}", self.values.get("peft_version") or "")
        return [int(number) for number in numbers[:2]] < [major, minor]

    def _by_pattern(self, patterns: str, default: str, layer: str) -> float:
        table = self.values.get(patterns) or {}
        try:
            key = next((k for k in table if re.match(rf"(.*\.)?({k})$", layer)), layer)
        except (re.error, RecursionError, OverflowError) as error:
            raise _invalid(self.source, patterns, f"a pattern is not valid ({error})") from None
        value = table.get(key, self.values[default])
        if type(value) not in _NUMBER or not (abs(value) < 2**63 and isfinite(value)):
            raise _invalid(self.source, default, f"{value!r:.100} is no finite number")
        return float(value)


def parse_settings(source: str, values: Mapping[str, Any]) -> Settings:
    """An option that is set and unknown may change the arithmetic, so it is refused."""
    if values.get("peft_type") != "LORA":
        raise CheckpointError(
            f"{source} gives the peft_type {values.get('peft_type')!r:.100}, and only 'LORA' is "
            f"merged. {USE_PEFT}"
        )
    for key in ("r", "lora_alpha", *(key for key in values if key in _TYPES)):
        if type(values.get(key)) not in _TYPES[key]:
            raise _invalid(source, key, f"it is {values.get(key)!r:.100}")
    unknown = [
        key
        for key, value in values.items()
        if value and key not in _TYPES and not _IRRELEVANT.fullmatch(key)
    ]
    if unknown:
        raise CheckpointError(
            f"{source} sets {listing(unknown)}, which lazyload can't merge. {USE_PEFT}"
        )
    init = values.get("init_lora_weights", True)
    if init not in _INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"{source} has init_lora_weights={init!r:.100}, so it was trained on changed base "
            "weights. If the source holds those, set it to true. If it is the original model, save "
            "the adapter with peft's path_initial_model_for_weight_conversion."
        )
    return Settings(source, values)


def _invalid(source: str, key: str, fault: str) -> CheckpointError:
    return CheckpointError(f"{source} has no valid {key}: {fault}. Correct it, or save it again.")
