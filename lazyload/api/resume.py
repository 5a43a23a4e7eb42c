"""Opens a checkpoint's whole tree, for a `load_into` that is given more than a module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable

import torch

from lazyload.api.options import Options, values_of
from lazyload.api.rank import OpenRank
from lazyload.errors import CheckpointError
from lazyload.formats.tree import descend
from lazyload.layouts.dcp import Distributed
from lazyload.layouts.subtree import Subtree
from lazyload.model.tensors import ModelTensors, find_tensors
from lazyload.planning.selection import Selection
from lazyload.planning.specs import Target
from lazyload.resume.optimizer import find_optimizer
from lazyload.resume.plan import ModuleFill, Saved, StatePlan, plan_state
from lazyload.resume.state import Leaf

PlanModule = Callable[[torch.nn.Module, ModelTensors, OpenRank, Any], ModuleFill]


def plan_resume(
    leaves: list[Leaf],
    opened: OpenRank,
    options: Options,
    strict: bool,
    plan_module: PlanModule,
) -> StatePlan:
    catalog, layout = opened.catalog, opened.catalog.layout
    key, device = values_of(options, "key", "device")
    is_resharded = catalog.degree(opened.target) != layout.world_size

    def under_key(tree: Any) -> Any:
        return descend(layout.name, tree, key)[0] if key else tree

    def plan_weights(
        module: torch.nn.Module, name: str | None, pick: Callable[[Any], Any]
    ) -> ModuleFill:
        label = layout.name if name is None else f"{layout.name} (under {name!r})"
        own = replace(catalog, layout=Subtree(layout, label, lambda tree: pick(under_key(tree))))
        target, place = opened.target, device
        if name is None:
            own, target, place = (
                replace(own, selection=Selection()),
                Target(target.world_size),
                None,
            )
        weights = replace(opened, catalog=own, target=target, specs=own.specs(opened.rank, target))
        return plan_module(module, find_tensors(module), weights, place)

    tree = under_key(layout.tree(0 if is_resharded else opened.rank))
    if leaves and not leaves[0].path:
        tree = find_optimizer(layout.name, tree, key)
    is_distributed = isinstance(layout, Distributed)
    saved = Saved(layout.name, tree, is_distributed, catalog.selection.renamed, plan_weights)
    state = plan_state(leaves, saved, strict)
    if is_resharded and state.slots:
        raise CheckpointError(
            f"{layout.name}: only a module's weights can be resharded, and {state.slots[0].name!r} "
            f"is none. Resume with world_size={layout.world_size}, or leave it out of the state."
        )
    return state
