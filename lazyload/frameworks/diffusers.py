"""What diffusers knows of a ModelMixin."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Collection, Mapping

import diffusers
import torch
from torch import nn

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression
from lazyload.errors import UsageError
from lazyload.frameworks.base import Framework, Origin, Published, Tensors, default_shard_size
from lazyload.frameworks.private_api import PrivateApi
from lazyload.frameworks.wrappers import stand_in
from lazyload.layouts.huggingface.files import DIFFUSERS

_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_NAMES = {
    f"{_MODEL}._fix_state_dict_keys_on_load": ("state_dict",),
    f"{_MODEL}._keys_to_ignore_on_load_unexpected": (),
}


class Diffusers(Framework):
    name = "diffusers"
    apis = (PrivateApi("0.36", "1", "0.43", _NAMES),)

    def converted(self, saved: Mapping[str, Expression], origin: Origin) -> Tensors:
        tensors: Tensors = dict(saved)
        self.model._fix_state_dict_keys_on_load(tensors)
        return tensors

    def ignored(self, missing: list[str], unexpected: list[str]) -> set[str]:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return {name for name in unexpected if any(re.search(each, name) for each in patterns)}

    def build_again(self) -> nn.Module:
        return type(self.model).from_config(self.model.config)  # type: ignore[no-any-return]

    def quantized_state(self) -> tuple[Mapping[str, Any] | None, Mapping[str, str]]:
        quantizer = vars(self.model).get("hf_quantizer")
        if quantizer is not None and not quantizer.is_serializable:
            raise UsageError(f"diffusers can't save a model with a {type(quantizer).__name__}.")
        if not hasattr(quantizer, "get_state_dict_and_metadata"):
            return None, {}
        state, metadata = quantizer.get_state_dict_and_metadata(self.model.state_dict(), True)
        return state, {key: str(value) for key, value in metadata.items()}

    def kept_wide(self, dtype: DType) -> Collection[str]:
        return getattr(self.model, "_keep_in_fp32_modules", None) or ()

    def publish(
        self, tensors: dict[str, torch.Tensor], ties: Mapping[str, str], folder: Path
    ) -> Published:
        stand_in(self.model).save_config(folder)  # under the name that its class had at first
        return Published(DIFFUSERS, {"": tensors}, default_shard_size(diffusers.ModelMixin))
