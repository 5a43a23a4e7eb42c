"""The step that runs a model's own `load_state_dict` on lazy tensors."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from contextlib import nullcontext
from typing import Any, Mapping

import torch
from torch import nn

from lazyload.core.collector import collector_paused
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError
from lazyload.lazy.state_dict import LazyStateDict, materialize_model
from lazyload.model.copies import BatchingReader, Copies
from lazyload.model.match import Match
from lazyload.model.report import ROTARY_TABLES, LoadReport, tolerate
from lazyload.model.tensors import ModelTensor
from lazyload.runtime import torch_private


def run_hooks(
    match: Match,
    blank: list[ModelTensor],
    unset: list[ModelTensor],
    extra_states: Mapping[str, Any],
    versions: dict[str, Any],
    reading: ReadOptions,
    progress: Progress,
) -> tuple[LoadReport, set[ModelTensor]]:
    """Also gives those of `blank` and `unset` that nothing wrote to. `blank` have new memory."""
    model, reader = match.model, BatchingReader(match.specs, reading, progress)
    watched = blank + unset
    with collector_paused():
        lazies = LazyStateDict(match.specs, reader)
    with lazies:
        state = _state_for(match, lazies)
        state.update(extra_states)
        torch_private.set_module_versions(state, {**_versions_that_match(match), **versions})
        done = (
            (holder.get(), state[name])
            for name, entry in match.named.items()
            if entry in match.loaded and entry not in match.hooked
            for holder in entry.holders
        )
        copies = Copies(model, reader, done, watched, blank)
        is_inference = any(not e.fault and e.tensor.is_inference() for e in match.tensors)
        with torch.inference_mode() if is_inference else nullcontext(), copies.watching():
            missing, unexpected = _load(model, state, copies.errors)
        state = {}  # or the block's end would search the process for who keeps its tensors
        if reader.failure:
            raise reader.failure
        if lazies.is_used_elsewhere():
            materialize_model(model)
    excused = {*match.unrestored, *match.translation.excused}
    added = [name for name in match.report.missing_keys if name.endswith(":]")]
    report = LoadReport([name for name in missing if name not in excused] + added, unexpected)
    return tolerate(report), {entry for entry in watched if not copies.is_written(entry)}


def _versions_that_match(match: Match) -> dict[str, Any]:
    """Where the file records no version, a module whose names all match is taken to be current."""
    unmatched = [name for name, entry in match.named.items() if entry not in match.loaded]
    prefixes = {name.rsplit(".", n)[0] for name in unmatched for n in range(name.count(".") + 1)}
    current = torch_private.module_versions(match.model.state_dict(keep_vars=True))
    return {p: value for p, value in current.items() if p not in prefixes and (p or not unmatched)}


def _state_for(match: Match, lazies: LazyStateDict) -> dict[str, Any]:
    unrestored = tuple(match.unrestored)
    state = OrderedDict(
        (name, lazy)
        for name, lazy in lazies.items()
        if not (name in match.extra_specs or name.startswith(unrestored))
    )
    for name, entry in match.named.items():
        if entry in match.computed and entry in match.hooked:
            state[name] = match.computed[entry].make()
        elif entry in match.grown:  # it is filled already, and torch would refuse its shape
            state[name] = entry.tensor.detach()
        elif entry in match.loaded and name not in state:  # one name of a tie is enough
            state[name] = lazies[match.loaded[entry].name]
        elif name.endswith(ROTARY_TABLES) and name in state and entry not in match.loaded:
            del state[name]
    return state


def _load(model: nn.Module, state: dict[str, Any], errors: list[Exception]) -> LoadReport:
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
    try:
        outcome = model.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    except RuntimeError as summary:
        if not str(summary).startswith("Error(s) in loading state_dict"):
            raise
        typed = (error for error in errors if type(error) is not RuntimeError)
        raise next(typed, CheckpointError(str(summary))) from None
    return LoadReport(*map(list, outcome[:2] if isinstance(outcome, tuple) else ((), ())))
