"""Checks a training state against a checkpoint's tree, and then restores it."""

from __future__ import annotations

import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Dict, NamedTuple, Sequence, Tuple

import torch
from torch import nn

from lazyload.core.text import listing, log, name_tensors
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError
from lazyload.formats.tree import ABSENT, as_mapping, key_text, lookup
from lazyload.formats.tree.flatten import Flattener, KeyPath
from lazyload.model.fill import fill_model
from lazyload.model.match import Match
from lazyload.model.names import without_wrappers
from lazyload.model.placement import Wanted, parts_of
from lazyload.model.report import LoadReport, list_faults
from lazyload.planning.requests import Plan, Request, plan_reads
from lazyload.resume.optimizer import Parameters, restore_optimizer
from lazyload.resume.slots import Restore, Slot, map_slots, slots_in
from lazyload.resume.state import Kind, Leaf
from lazyload.resume.stateful import restore_stateful, restore_value
from lazyload.runtime import torch_private
from lazyload.runtime.calculate import calculate
from lazyload.runtime.sink import TensorSink

ModuleFill = Tuple[Match, Wanted, Dict[str, Any]]  # the first arguments of `fill_model`


class Saved(NamedTuple):
    """The checkpoint's side."""

    name: str
    tree: Any
    is_distributed: bool  # then its keys are text, and its empty dicts are gone
    rename: Callable[[str], str]
    # Plans a module's load. It takes the module, its name in the state, and a function that finds
    # its weights in a tree. Without a name, the options for weights don't apply.
    plan_module: Callable[[nn.Module, str | None, Callable[[Any], Any]], ModuleFill]


@dataclass(frozen=True)
class StatePlan:
    modules: list[tuple[str, ModuleFill]]  # each with the prefix of its names
    restores: list[Restore]
    slots: list[Slot]
    requests: list[Request]  # for the slots
    report: LoadReport  # of all but the modules

    @property
    def plan(self) -> Plan:
        plans = [*(wanted.plan for _, (_, wanted, _) in self.modules), plan_reads(self.requests)]
        allocations: dict[str, list[int]] = defaultdict(list)
        for plan in plans:
            for device, sizes in plan.allocations.items():
                allocations[device] += sizes
        requests = [request for plan in plans for request in plan.requests]
        return Plan(requests, dict(allocations), sum(plan.read_bytes for plan in plans))


def plan_state(leaves: Sequence[Leaf], saved: Saved, strict: bool) -> StatePlan:
    """Changes nothing in the state."""
    modules, restores = [], []
    for leaf in (leaf for leaf in leaves if leaf.kind is Kind.MODULE):
        if lookup(saved.tree, leaf.path) is not ABSENT:
            pick = partial(lookup, path=leaf.path)
            modules.append((f"{leaf.name}.", saved.plan_module(leaf.value, leaf.name, pick)))
        elif leaf.value.state_dict():
            restores.append(Restore(missing=[leaf.name]))
    if tensors := [leaf for leaf in leaves if leaf.kind is Kind.TENSOR]:
        holder = nn.Module()  # so that they are checked and filled as a model's buffers are
        torch_private.own_buffers(holder).update((leaf.name, leaf.value) for leaf in tensors)
        paths = {leaf.name: leaf.path for leaf in tensors}
        modules.append(("", saved.plan_module(holder, None, partial(_gather, paths))))
        restores.append(Restore(load=lambda _: _take_untied(tensors, holder)))

    parameters = _describe_parameters([fill for _, fill in modules], saved.rename)
    restorers: dict[Kind, Callable[[str, Leaf, Any], Restore]] = {
        Kind.OPTIMIZER: partial(restore_optimizer, parameters=parameters),
        Kind.STATEFUL: restore_stateful,
        Kind.VALUE: partial(restore_value, is_distributed=saved.is_distributed),
    }
    for leaf in (leaf for leaf in leaves if leaf.kind in restorers):
        restores.append(restorers[leaf.kind](saved.name, leaf, lookup(saved.tree, leaf.path)))

    report = LoadReport(
        [name for each in restores for name in each.missing],
        [name for each in restores for name in each.unexpected],
    )
    faults = [fault for each in restores for fault in each.faults]
    if faults or (strict and any(report)):
        raise _mismatch(saved, report, faults, leaves)
    slots = slots_in([each.value for each in restores])
    requests = [request for slot in slots for request in slot.requests()]
    return StatePlan(modules, restores, slots, requests, report)


def restore_state(
    state: StatePlan, reading: ReadOptions, progress: Progress, get_seed: Callable[[], int]
) -> LoadReport:
    """Modules come first, since an optimizer casts its state to its parameters as they are then."""

    def own_seed(prefix: str) -> int:
        return zlib.crc32(prefix.encode(), get_seed())

    missing, unexpected = [], []
    for prefix, fill in state.modules:
        report = fill_model(*fill, reading, progress, partial(own_seed, prefix))
        missing += [prefix + name for name in report.missing_keys]
        unexpected += [prefix + name for name in report.unexpected_keys]
    for restore in state.restores:
        restore.release()
    tensors = {slot: slot.allocate() for slot in state.slots}
    targets = [part for tensor in tensors.values() for _, part in parts_of(tensor)]
    with Executor(state.requests, reading, progress, calculate) as executor:
        executor.run(state.requests, TensorSink(targets))
    for restore in state.restores:
        restore.load(map_slots(restore.value, tensors.__getitem__))

    left, unused = state.report
    if left:
        log.warning("Not in the checkpoint, and left as they were: %s", name_tensors(left))
    if unused:
        log.warning("Not in the optimizer, and not loaded: %s", name_tensors(unused))
    return LoadReport(missing + left, unexpected + unused)


def _gather(paths: dict[str, KeyPath], tree: Any) -> dict[str, Any]:
    found = {name: lookup(tree, path) for name, path in paths.items()}
    return {name: value for name, value in found.items() if value is not ABSENT}


def _take_untied(leaves: list[Leaf], holder: nn.Module) -> None:
    """One tensor under two keys becomes two, if the checkpoint has different values for them."""
    for leaf in leaves:
        if (tensor := torch_private.own_buffers(holder)[leaf.name]) is not leaf.value:
            leaf.container[leaf.path[-1]] = tensor


def _describe_parameters(fills: list[ModuleFill], rename: Callable[[str], str]) -> Parameters:
    """torch.distributed.checkpoint names an optimizer's state without the wrappers' prefixes."""
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    placements: dict[torch.Tensor, tuple[torch.device, torch.dtype]] = {}
    for match, wanted, _ in fills:
        for name, entry in match.named.items():
            bare = without_wrappers(name)
            names[entry.tensor] += (name, bare, bare[7:] if bare.startswith("module.") else bare)
            names[entry.tensor].append(match.names.plain(name))
        chosen = {**wanted.placements, **wanted.shapeless}
        placements.update((entry.tensor, placement) for entry, placement in chosen.items())
    return Parameters(names, placements, lambda name: without_wrappers(rename(name)))


def _mismatch(
    saved: Saved, report: LoadReport, faults: list[str], leaves: Sequence[Leaf]
) -> CheckpointError:
    missing, unexpected = report
    lines = [f"{saved.name} does not match the state, which is unchanged."]
    if missing:
        lines.append(f"Missing from the checkpoint: {name_tensors(missing)}")
        lines.append(f"Its keys are {listing(map(key_text, as_mapping(saved.tree) or ()))}.")
    if unexpected:
        lines.append(f"Unexpected in the checkpoint: {name_tensors(unexpected)}")
    if faults:
        lines += ["Mismatched:", *list_faults(faults)]
        lines.append("Build the optimizer as it was built when it was saved, or leave it out.")
    elif (missing and unexpected) or _may_be_elsewhere(saved, missing, leaves):
        lines.append("They may be saved under other names. Use the checkpoint's, or pass key.")
    else:
        lines.append("Pass strict=False to load what both have.")
    return CheckpointError("\n".join(lines))


def _may_be_elsewhere(saved: Saved, missing: list[str], leaves: Sequence[Leaf]) -> bool:
    """Whether more than a plain value is missing, while the state leaves saved tensors untaken."""
    if all(leaf.kind is Kind.VALUE for leaf in leaves if leaf.name in missing):
        return False
    walk = Flattener(saved.name)
    taken = [lookup(saved.tree, leaf.path) for leaf in leaves]
    return walk.branch(saved.tree).count > walk.branch(taken).count
