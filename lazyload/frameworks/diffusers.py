"""What diffusers knows of a ModelMixin."""

from __future__ import annotations

import re
from typing import Mapping

from torch import nn

from lazyload.core.expression import Expression
from lazyload.frameworks.base import Framework, Origin, Tensors
from lazyload.frameworks.private_api import PrivateApi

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
