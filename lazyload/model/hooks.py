"""Where a model has loading code of its own, which `load_state_dict` would run."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

from torch import nn

from lazyload import lazy
from lazyload.core.text import log, name_tensors
from lazyload.model.tensors import saved_prefix
from lazyload.runtime import torch_private


class Hooks(NamedTuple):
    """By the prefixes of their modules' names in the state dict."""

    prefixes: tuple[str, ...]  # of all such code, which may excuse a missing or unexpected name
    rewriting: tuple[str, ...]  # of the code that is given the state dict, unlike a post-hook


def find_hooks(model: nn.Module) -> Hooks:
    prefixes, rewriting = [], []
    for name, module in model.named_modules(remove_duplicate=False):
        loaders = torch_private.loaders_of(module)
        if not name:
            loaders.append(type(module).load_state_dict)
        if _has_foreign(loaders):
            rewriting.append(saved_prefix(name))
        elif not _has_foreign(torch_private.load_post_hooks(module).values()):
            continue
        prefixes.append(saved_prefix(name))
    if prefixes and not lazy.is_supported():
        names = name_tensors(prefix[:-1] or "the model" for prefix in prefixes)
        log.warning(
            "%s So they are not run.", lazy.unsupported(f"Running the load hooks of {names}")
        )
        return Hooks((), ())
    return Hooks(tuple(prefixes), tuple(rewriting))


def _has_foreign(hooks: Iterable[Any]) -> bool:
    return not all(map(torch_private.is_known_loader, hooks))
