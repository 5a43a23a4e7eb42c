"""Fills the tensors whose values are made on the host: new ones, and some converted ones."""

from __future__ import annotations

import zlib
from typing import Callable

import torch

from lazyload.core.strides import Box, box_at
from lazyload.core.text import log, name_tensors
from lazyload.errors import CheckpointError
from lazyload.frameworks.initial import Blank
from lazyload.lazy.expressions import lazy_tensors, real_of
from lazyload.model.match import Match
from lazyload.model.placement import Wanted, parts_of
from lazyload.model.tensors import ModelTensor
from lazyload.runtime import memory
from lazyload.runtime.cast import check_range

MAX_SCALE, ROUNDING = 10_000, 0.02


def fill_computed(match: Match, wanted: Wanted) -> None:
    for entry, computed in match.computed.items():
        if entry not in match.hooked:
            values = computed.make()
            check_range(entry.name, values, wanted.placements[entry].dtype)
            _write(entry, values, wanted)


def initialize(
    match: Match, wanted: Wanted, blank: list[ModelTensor], get_seed: Callable[[], int]
) -> list[ModelTensor]:
    """Returns those that now have values. Each rank makes all of a tensor, and keeps its shard."""
    plain, done, changed = match.names.plain, [], []
    entries = {
        plain(entry.name): entry for entry in blank if entry in wanted.placements and entry.is_held
    }
    if not entries:
        return []
    seed = get_seed()
    loaded = {plain(name): match.loaded.get(entry) for name, entry in match.named.items()}
    for prefix, framework in match.names.frameworks:

        def stored(name: str, prefix: str = prefix) -> torch.Tensor:
            spec = loaded[prefix + name]
            assert spec, f"{name} is not in the checkpoint"
            return real_of(lazy_tensors({name: spec.tensor}, match.origin.reading)[name])

        blanks = {
            name[len(prefix) :]: Blank(_shape_of(_region(match, e)), wanted.placements[e].dtype)
            for name, e in entries.items()
            if name.startswith(prefix)
        }
        own_seed = zlib.crc32(prefix.encode(), seed)  # or two models would get one head
        for name, values in framework.initial_values(blanks, stored, own_seed):
            done.append(entries[prefix + name])
            if _looks_scaled(done[-1].tensor, values):
                changed.append(done[-1].name)
            _write(done[-1], values, wanted, _region(match, done[-1]))
    if changed:
        log.warning(
            "The model looks as it does after to_empty(), so these were computed from its config. "
            "If you had changed them, do it again: %s",
            name_tensors(changed),
        )
    for entry in match.grown.intersection(blank).difference(done):
        raise CheckpointError(f"The model's code does not initialise the new rows of {entry.name}.")
    if any(isinstance(entry.tensor, torch.nn.Parameter) for entry in done):
        torch.rand(1, device="cpu")  # so that the next model gets another seed
    return done


def _looks_scaled(old: torch.Tensor, new: torch.Tensor) -> bool:
    """As a rotary table is for a longer context. What to_empty() leaves is seldom so near."""
    if old.is_meta or type(old) is not torch.Tensor or old.shape != new.shape:
        return False
    ratios = (old.detach().cpu().double() / new.double())[new != 0]
    is_near = ((ratios > 1 / MAX_SCALE) & (ratios < MAX_SCALE)).all()
    return bool(is_near and ((ratios - 1).abs() > ROUNDING).any())


def _region(match: Match, entry: ModelTensor) -> Box:
    shape = entry.tensor.shape
    kept = match.loaded[entry].shape if entry in match.grown else shape
    return tuple(slice(old % new if new else 0, new) for old, new in zip(kept, shape))


def _shape_of(box: Box) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in box)


def _write(entry: ModelTensor, values: torch.Tensor, wanted: Wanted, region: Box = ()) -> None:
    region = region or box_at((0,) * values.dim(), values.shape)
    placement = wanted.placements[entry]
    if placement.converts(entry) or not entry.is_writable:
        entry.put(placement.allocate(entry.tensor))
    memory.mark_written([entry.tensor])
    for box, part in parts_of(entry.tensor, within=region):
        own = (slice(c.start - r.start, c.stop - r.start) for c, r in zip(box or region, region))
        memory.copy_bits(values[tuple(own)], part)
