"""What transformers, diffusers and peft know of their models, asked through one interface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from lazyload.frameworks.base import Framework

# By a model's base class, as its package and name: the class in this layer's file of that package.
FRAMEWORKS = {
    ("peft", "PeftModel"): "Peft",
    ("transformers", "PreTrainedModel"): "Transformers",
    ("diffusers", "ModelMixin"): "Diffusers",
}


def framework_of(module: nn.Module) -> Framework | None:
    """For this very module: `unwrap` it first. Imports no framework that the program has not."""
    for base in type(module).__mro__:
        package = base.__module__.partition(".")[0]
        if name := FRAMEWORKS.get((package, base.__name__)):
            return getattr(importlib.import_module(f"{__name__}.{package}"), name)(module)  # type: ignore[no-any-return]
    return None
