"""The only step that changes a model."""

from __future__ import annotations

from typing import Callable

import torch

from lazyload.core.text import log
from lazyload.model.match import Match
from lazyload.model.placement import Placement, Wanted
from lazyload.model.report import LoadReport, log_leftovers, rename_advice
from lazyload.model.tensors import ModelTensor, is_unwritten
from lazyload.runtime import devices, memory, places


def fill_model(match: Match, wanted: Wanted, read: Callable[[list[torch.Tensor]], None]) -> None:
    """`read` fills one tensor for each of the requests."""
    unset = unset_buffers(match)
    memory.mark_written(holder.get() for entry in match.loaded for holder in entry.holders)
    targets, arriving = [], []
    for entry in match.loaded:
        placement = wanted.placements[entry]
        if placement.keeps(entry):
            targets.append(entry.target)
            continue
        targets.append(placement.allocate(entry.tensor))
        if entry.tensor.device == placement.device:  # frees the old one now: both may not fit
            entry.put(targets[-1])
        else:
            arriving.append((entry, targets[-1]))
    on_host = places.allocate(list(wanted.on_host.values()), devices.CPU)
    read(targets + on_host)

    by_name = dict(zip(wanted.on_host, on_host))
    for extra in match.extra_states:
        extra.module.set_extra_state(extra.value(by_name))
    for entry, spec in match.long_tables.items():
        take_repeated(entry, by_name[spec.name], wanted.placements[entry])
    for entry, new in arriving:
        entry.put(new)
    memory.mark_written(entry.tensor for entry, _ in arriving)  # it is no emptied model now
    for entry, placement in wanted.placements.items():
        old = entry.tensor
        if not old.is_meta and (old.device, old.dtype) != placement:
            entry.put(old.data.to(*placement))
    finish_model(match, wanted, match.report, unset)


def finish_model(
    match: Match, wanted: Wanted, report: LoadReport, unset: list[ModelTensor]
) -> None:
    for entry, alias in wanted.aliases.items():
        if alias:
            entry.put(alias.view())
    for entry in match.tensors:
        for holder in entry.adopted:
            holder.set(entry.tensor)
    if report.missing_keys and not match.has_any(report):
        log.warning("Nothing was loaded, since no name matches. %s", rename_advice(report))
    stale = [entry for entry, alias in wanted.aliases.items() if not alias]
    on_meta = [entry for entry in match.tensors if entry.tensor.is_meta]
    log_leftovers(
        report,
        unrestored=match.unrestored,
        untied=match.untied,
        on_meta=[entry.name for entry in on_meta],
        stale=[entry.name for entry in stale if not entry.tensor.is_meta],
        unset=[entry.name for entry in unset if not entry.tensor.is_meta],
    )


def unset_buffers(match: Match) -> list[ModelTensor]:
    filled = {*match.loaded, *match.long_tables}
    return [
        entry
        for entry in (match.tensors if match.is_emptied else ())
        if not (entry in filled or entry.fault or isinstance(entry.tensor, torch.nn.Parameter))
        and is_unwritten(entry.tensor)
    ]


def take_repeated(entry: ModelTensor, table: torch.Tensor, placement: Placement) -> None:
    """GLM's converter repeats the rotary table. Any other long one is another model's."""
    rows = table.view(-1, len(entry.tensor))
    if (rows == rows[0]).all():
        entry.put(rows[0].to(*placement, copy=True))
    else:
        log.warning("%r has another size in the checkpoint, and is not loaded.", entry.name)
