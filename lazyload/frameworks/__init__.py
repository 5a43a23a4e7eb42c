"""What transformers, diffusers and peft know of their models, asked through one interface."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any, Iterator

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
    found = _base_of(type(module))
    return _framework(*found, module) if found else None


def frameworks_in(model: nn.Module) -> Iterator[tuple[str, Framework]]:
    """The outermost models in a module, with the prefixes of their names, for loading them.

    One that was given an adapter in place, as by `add_adapter`, is peft's.
    """
    outer: tuple[str, ...] = ()
    is_possible = any(package in sys.modules for package, _ in FRAMEWORKS)
    for name, module in model.named_modules() if is_possible else ():
        is_adapted = "peft_config" in vars(module) and "peft" in sys.modules
        found = ("peft", "PeftModel") if is_adapted else _base_of(type(module))
        if found and not name.startswith(outer):
            outer += (name and f"{name}.",)
            yield outer[-1], _framework(*found, module)


def _base_of(kind: type) -> tuple[str, str] | None:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next(filter(FRAMEWORKS.__contains__, bases), None)


def _framework(package: str, base: str, module: nn.Module) -> Any:
    return getattr(importlib.import_module(f"{__name__}.{package}"), FRAMEWORKS[package, base])(
        module
    )
