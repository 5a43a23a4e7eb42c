"""The only step that changes a model."""

from __future__ import annotations

from typing import Any, Callable

import torch

from lazyload.core.collector import collector_paused
from lazyload.core.text import log
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.model.made import fill_computed, initialize
from lazyload.model.match import Match
from lazyload.model.names import remember_adapter
from lazyload.model.packed import follow_parts
from lazyload.model.placement import Examples, Placement, Wanted, parts_of, stored_box
from lazyload.model.report import LoadReport, log_leftovers, mismatch
from lazyload.model.tensors import ModelTensor
from lazyload.model.ties import split_in_fsdp
from lazyload.model.wiring import warn_of_padded_ties
from lazyload.runtime import devices, memory, places, torch_private
from lazyload.runtime.calculate import calculate
from lazyload.runtime.dtensor import local_tensor
from lazyload.runtime.set_data import set_data
from lazyload.runtime.sink import TensorSink


def fill_model(
    match: Match,
    wanted: Wanted,
    versions: dict[str, Any],
    reading: ReadOptions,
    progress: Progress,
    get_seed: Callable[[], int],
) -> LoadReport:
    """`versions` are the modules' versions that the checkpoint records."""
    report, unset = match.report, _unset(match)
    split_in_fsdp(match.model, match.tensors)
    with collector_paused():
        on_host = _run_requests(match, wanted, reading, progress)
    fill_computed(match, wanted)
    for entry in match.packed:
        follow_parts(entry)
    for entry, spec in match.long_tables.items():
        _take_repeated(entry, on_host[spec.name], wanted.placements[entry])
    blank = _place_others(match, wanted)
    _connect(match, wanted)
    if match.hooks.prefixes:
        from lazyload.model.through_hooks import run_hooks

        extra_states = {extra.name: extra.value(on_host) for extra in match.extra_states}
        report, unwritten = run_hooks(
            match, blank, unset, extra_states, versions, reading, progress
        )
        for entry in unwritten.intersection(blank):
            set_data(entry.tensor, memory.empty_like(entry.tensor, device="meta"))
        _connect(match, wanted)
        unset = [entry for entry in unset if entry in unwritten]
        if match.strict and any(report):
            raise mismatch(match.source, report, [], match.advise(), is_unchanged=False)
    else:
        for extra in match.extra_states:
            extra.module.set_extra_state(extra.value(on_host))
    written = {e for e in match.hooked if not (e.tensor.is_meta or e in unset)}
    blank = [entry for entry in match.blank if entry not in written]
    made = initialize(match, wanted, blank, get_seed)
    unset = [entry for entry in unset if entry not in made]
    remember_adapter([match.named[name] for name in match.translation.of_adapter])
    for module in {holder.module: None for entry in wanted.replaced for holder in entry.holders}:
        if isinstance(module, torch.nn.RNNBase):
            module.flatten_parameters()  # or cuDNN would copy the weights at each call
    _warn(match, wanted, report, unset, set(made))
    return report


def _run_requests(
    match: Match, wanted: Wanted, reading: ReadOptions, progress: Progress
) -> dict[str, torch.Tensor]:
    """Fills all that no hook can change, in one run. Returns the tensors of `wanted.on_host`."""
    entries = match.read
    memory.mark_written(tensor for entry in entries for tensor in (entry.tensor, *entry.twins))
    targets: list[torch.Tensor] = []
    examples: Examples = {}
    arriving = {}  # they stay as they are if the read fails
    for entry, spec in entries.items():
        tensor = entry.tensor
        if entry in wanted.replaced:
            placement = wanted.placements[entry]
            arriving[entry] = tensor = placement.allocate(tensor, examples)
            if entry in match.grown and not entry.tensor.is_meta:  # its last rows stay
                memory.copy_bits(local_tensor(entry.tensor).detach(), local_tensor(tensor))
            # Now, if both may not fit: the old one is freed, or FSDP2 pads a copy of the new one.
            is_padded = any(map(torch_private.fsdp_pads, entry.fsdp))
            if entry.tensor.device == placement.device or is_padded:
                entry.put(arriving.pop(entry))
                tensor = entry.tensor
        targets += [part for _, part in parts_of(tensor, within=stored_box(entry, spec))]
    on_host = places.allocate(list(wanted.on_host.values()), devices.CPU)
    with Executor(wanted.requests, reading, progress, calculate) as executor:
        executor.run(wanted.requests, TensorSink(targets + on_host))
    targets.clear()  # FSDP2 may pin each shard into new memory
    for entry in list(arriving):
        entry.put(arriving.pop(entry))
    return dict(zip(wanted.on_host, on_host))


def _place_others(match: Match, wanted: Wanted) -> list[ModelTensor]:
    """Moves and casts what is not loaded yet. Returns the meta tensors that hooks may fill."""
    for entry, (device, dtype) in wanted.shapeless.items():
        set_data(entry.tensor, memory.empty((0,), dtype, device))
    blank = []
    for entry, placement in wanted.placements.items():
        if entry not in wanted.replaced or (entry in match.loaded and entry not in match.hooked):
            continue
        old = entry.tensor
        if old.is_meta:
            if entry in match.hooked and entry not in match.long_tables:
                entry.put(placement.allocate(old))
                blank.append(entry)
        elif placement.converts(entry) or entry in match.hooked:
            values = placement.allocate(old)
            memory.copy_bits(local_tensor(old).detach(), local_tensor(values))
            entry.put(values)
    return blank


def _connect(match: Match, wanted: Wanted) -> None:
    for entry, alias in wanted.aliases.items():
        if alias:
            entry.put(alias.view())
    for entry in match.tensors:
        if entry.adopted or entry.fsdp:
            entry.connect()


def _unset(match: Match) -> list[ModelTensor]:
    if not match.emptied:
        return []
    filled = {*match.long_tables, *(match.loaded.keys() - match.hooked - match.grown)}
    return [e for e in match.tensors if id(e.tensor) in match.emptied and e not in filled]


def _take_repeated(entry: ModelTensor, table: torch.Tensor, placement: Placement) -> None:
    """GLM's converter repeats the rotary table. Any other long one is another model's."""
    rows = table.view(-1, len(entry.tensor))
    if (rows == rows[0]).all():
        entry.put(rows[0].to(*placement, copy=True))
    else:
        log.warning("%r has another size in the checkpoint, and is not loaded.", entry.name)


def _warn(
    match: Match,
    wanted: Wanted,
    report: LoadReport,
    unset: list[ModelTensor],
    made: set[ModelTensor],
) -> None:
    if report.missing_keys and not match.has_any(report):
        log.warning("Nothing was loaded, since no name matches. %s", match.advise())
    warn_of_padded_ties(match.tensors)
    stale = [entry for entry, alias in wanted.aliases.items() if not alias]
    on_meta = [entry for entry in match.tensors if entry.tensor.is_meta and entry.is_held]
    if on_meta and match.names.obstacle:
        log.warning("%s", match.names.obstacle)
    named, translation, fresh = match.named, match.translation, {*made, *on_meta}
    log_leftovers(
        report,
        unrestored=match.unrestored,
        untied=match.untied,
        on_meta=[entry.name for entry in on_meta],
        stale=[entry.name for entry in stale if not entry.tensor.is_meta],
        unset=[entry.name for entry in unset if not entry.tensor.is_meta],
        initialized=[n for n in report.missing_keys if named.get(n.partition("[")[0]) in made],
        head=translation.head,
        derived=[name for name in sorted(translation.derived) if named[name] not in fresh],
        replaced=translation.replaced,
    )
