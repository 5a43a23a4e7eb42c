"""Refuses changes that an optimizer, FSDP2 or DistributedDataParallel could not follow."""

from __future__ import annotations

from typing import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lazyload.core.text import log, name_tensors
from lazyload.model.tensors import ModelTensor
from lazyload.runtime import memory, torch_private
from lazyload.runtime.dtensor import is_dtensor

# Before this version FSDP2 pads a shard again at every chance, into new memory.
FSDP_KEEPS_PADDING = (2, 10)


def wiring_faults(
    model: nn.Module,
    tensors: list[ModelTensor],
    converted: set[ModelTensor],  # they get another device or dtype
    replaced: set[ModelTensor],  # they get new memory, for that or another reason
) -> Iterator[str]:
    tensors = [e for e in tensors if (e in replaced or e.adopted or e.fsdp) and not e.fault]
    if not tensors:
        return
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    replicated = {id(parameter) for module in wrappers for parameter in module.parameters()}
    optimized = _optimized() if any(entry.adopted for entry in tensors) else set()
    for entry in tensors:
        if entry in replaced and memory.is_wrapper(entry.tensor) and not is_dtensor(entry.tensor):
            yield (
                f"{entry.name}: only a {type(entry.tensor).__name__} knows how to make another, so "
                "it can't be moved, cast, untied or taken off the meta device here; do that first"
            )
        elif (entry.fsdp or entry.adopted or replicated) and (
            fault := _fault(entry, entry in converted, replicated, optimized)
        ):
            yield f"{entry.name}: {fault}"


def warn_of_padded_ties(tensors: Iterable[ModelTensor]) -> None:
    names = [entry.name for entry in tensors if entry.fsdp and _is_padded_tie(entry)]
    if names:
        log.warning(
            "FSDP2 sharded each name of these ties by itself, and unevenly: %s. They train "
            "correctly, but casting or moving the model with .to() would untie them. To be safe, "
            "tie them before fully_shard (in transformers, call model.tie_weights()).",
            name_tensors(names),
        )


def _fault(
    entry: ModelTensor, is_converted: bool, replicated: set[int], optimized: set[int]
) -> str:
    tensor, dropped = entry.tensor, {id(holder.get()) for holder in entry.adopted}
    if is_converted and any(map(torch_private.fsdp_has_run, entry.fsdp)):
        return (
            "FSDP2 fixed its dtype and device at the model's first forward pass; load without "
            "dtype and device, or load before the model runs"
        )
    if _is_padded_tie(entry) and torch_private.VERSION < FSDP_KEEPS_PADDING:
        return (
            "it is tied, but FSDP2 sharded each of its names by itself, and unevenly; tie them "
            "before fully_shard (in transformers, call model.tie_weights())"
        )
    if (is_converted and id(tensor) in replicated) or dropped & replicated:
        return (
            "DistributedDataParallel would stop averaging its gradient once it is moved, cast, "
            "tied or untied; call load_into before wrapping the model"
        )
    if dropped & optimized and id(tensor) not in optimized and tensor.requires_grad:
        return (
            "the load ties or unties it, and an optimizer that exists already would not train it; "
            "build the optimizer after load_into"
        )
    return ""


def _is_padded_tie(entry: ModelTensor) -> bool:
    return len(entry.fsdp) > 1 and any(map(torch_private.fsdp_pads, entry.fsdp))


def _optimized() -> set[int]:
    """The ids of the parameters that this process's optimizers have."""
    from lazyload.lazy.owners import every_owner  # most loads need nothing of that package

    optimizers = (each for each in every_owner() if isinstance(each, torch.optim.Optimizer))
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}
