"""What any module may say of itself, in the manner of transformers and accelerate."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import nn

# Where peft's wrappers keep the layer that they took the place of.
PEFT_ORIGINALS = ("base_layer.", "original_module.", "token_adapter.base_layer.")


def declared_ties(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Each source with a name that should share its tensor. Both are relative to the module."""
    for target, source in (vars(module).get("all_tied_weights_keys") or {}).items():
        yield source, target
    get_head = getattr(type(module), "get_output_embeddings", None)
    if get_head and getattr(getattr(module, "config", None), "tie_word_embeddings", False):
        head = get_head(module)
        if head is not None and hasattr(module, "get_input_embeddings"):
            table = module.get_input_embeddings()  # type: ignore[operator]
            names = {inner: name for name, inner in module.named_modules()}
            yield f"{names.get(table)}.weight", f"{names.get(head)}.weight"


def is_initialized(tensor: torch.Tensor) -> bool:
    """transformers marks what it has loaded or initialized."""
    return bool(getattr(tensor, "_is_hf_initialized", False))


def mark_initialized(tensor: Any) -> None:
    """transformers' initialization passes over it."""
    tensor._is_hf_initialized = True


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate keeps the module's weights elsewhere, and brings them for each call."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook]) if hook else ()
    return bool(hooks) and any(getattr(each, "offload", False) is True for each in hooks)


def tensor_parallel_degree(module: nn.Module) -> int:
    return vars(module).get("_tp_size") or 1
