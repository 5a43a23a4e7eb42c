"""Runs a model's own `load_state_dict` on lazy tensors, once each of its tensors has its place."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError
from lazyload.lazy.reader import Reader
from lazyload.lazy.state_dict import LazyStateDict, materialize_model
from lazyload.lazy.tensor import AssigningData, materialize
from lazyload.model.fill import finish_model, take_repeated, unset_buffers
from lazyload.model.match import ROTARY_TABLES, Match, tolerate
from lazyload.model.placement import Wanted
from lazyload.model.report import LoadReport, mismatch
from lazyload.model.tensors import ModelTensor
from lazyload.planning.specs import TensorSpecs
from lazyload.runtime import memory
from lazyload.runtime.dtensor import local_tensor


def load_through_hooks(
    model: nn.Module,
    match: Match,
    wanted: Wanted,
    specs: TensorSpecs,
    versions: dict[str, Any],
    strict: bool,
    reading: ReadOptions,
    progress: Progress,
) -> LoadReport:
    unset = unset_buffers(match)
    were_meta = _give_memory(match, wanted)
    with LazyStateDict(
        specs, Reader(specs, reading, _Borrowed(progress), is_strict=True)
    ) as lazies:
        for entry, spec in match.long_tables.items():
            take_repeated(entry, lazies[spec.name] + 0, wanted.placements[entry])
        state = _state_for(match, lazies)
        state._metadata = {**_versions_that_match(model, match), **versions}
        is_inference = any(not e.fault and e.tensor.is_inference() for e in match.tensors)
        with torch.inference_mode() if is_inference else nullcontext(), AssigningData():
            outcome = _load(model, state)
        materialize_model(model)

    missing = [name for name in outcome[0] if name not in match.unrestored]
    unmatched = {match.named.get(name) for name in missing}
    for entry, meta in were_meta.items():
        ends = _ends(entry.tensor)
        is_unset = entry in unmatched if ends is None else bool(ends.isnan().all())
        if is_unset and entry.holders[0].get() is entry.tensor:
            for holder in (*entry.holders, *entry.adopted):
                holder.set(meta)
            entry.tensor = meta
    report = tolerate(LoadReport(missing, list(outcome[1])))
    if strict and any(report):
        raise mismatch(match.source, report, [], match.has_any(report), is_unchanged=False)
    unset = [entry for entry in unset if entry not in match.pending or entry.name in missing]
    finish_model(match, wanted, report, unset)
    return report


class _Borrowed(Progress):
    """Another's progress, which outlives this load."""

    def __init__(self, progress: Progress) -> None:
        self.advance, self.idle = progress.advance, progress.idle  # type: ignore[method-assign]


def _give_memory(match: Match, wanted: Wanted) -> dict[ModelTensor, torch.Tensor]:
    """Returns the meta tensors that the hooks may, or may not, fill."""
    were_meta = {}
    for entry, (device, dtype) in wanted.shapeless.items():
        entry.tensor.data = memory.empty((0,), dtype, device)
    for entry, placement in wanted.placements.items():
        old = entry.tensor
        if old.is_meta and entry not in match.long_tables:
            were_meta[entry] = old
            entry.put(placement.allocate(old))
            if (ends := _ends(entry.tensor)) is not None:
                ends.fill_(float("nan"))  # to tell afterwards whether anything wrote to it
        elif not (old.is_meta or placement.keeps(entry)):
            values = placement.allocate(old)
            memory.copy_bits(old.detach(), values)  # a hook may leave it as it is
            entry.put(values)
        for holder in entry.adopted:
            holder.set(entry.tensor)
    return were_meta


def _ends(tensor: torch.Tensor) -> torch.Tensor | None:
    """The first and the last element, if they can hold a NaN."""
    local = local_tensor(tensor).detach()
    if not (local.is_floating_point() and local.element_size() > 1 and local.numel()):
        return None
    return local.as_strided((min(local.numel(), 2),), (memory.reach(local) - 1,))


def _versions_that_match(model: nn.Module, match: Match) -> dict[str, Any]:
    """Where the file records no version, a module whose names all match is taken to be current."""
    unmatched = [name for name, entry in match.named.items() if entry not in match.loaded]
    prefixes = {name.rsplit(".", n)[0] for name in unmatched for n in range(name.count(".") + 1)}
    current = getattr(model.state_dict(keep_vars=True), "_metadata", {})
    return {p: value for p, value in current.items() if p not in prefixes and (p or not unmatched)}


def _state_for(match: Match, lazies: LazyStateDict) -> Any:
    state: Any = OrderedDict(lazies)
    for name, entry in match.named.items():
        if entry in match.loaded and name not in state:  # one name of a tie is enough
            state[name] = lazies[match.loaded[entry].name]
        elif name.endswith(ROTARY_TABLES) and name in state and entry not in match.loaded:
            del state[name]
    for extra in match.extra_states:
        tensors = {name: state.pop(name).clone() for name in extra.tensor_names}
        materialize(tensors.values())
        state[extra.name] = extra.value(tensors)
    for name in [name for name in state if name.startswith(tuple(match.unrestored))]:
        del state[name]
    return state


def _load(model: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]]:
    try:
        parameters = inspect.signature(model.load_state_dict).parameters.values()
        takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
        outcome = model.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    except CheckpointError:
        raise
    except RuntimeError as error:  # torch gathers what went wrong in each copy_ as text
        raise CheckpointError(str(error)) from None
    return (list(outcome[0]), list(outcome[1])) if isinstance(outcome, tuple) else ([], [])
