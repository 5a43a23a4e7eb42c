"""A DeepSpeed engine's or SwissArmyTransformer's tag folder: mp_rank_XX_model_states.pt."""

from __future__ import annotations

import re

from lazyload.errors import CheckpointError
from lazyload.formats.opaque import members
from lazyload.formats.payload import Shard, select
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree import as_mapping
from lazyload.formats.tree.search import WRAPPER_KEYS
from lazyload.layouts import glm, sat
from lazyload.layouts.base import Layout, Query, count_ranks, nearest, positive, unite
from lazyload.layouts.converted import Converted, refuse_unfinished
from lazyload.rules import RuleTable
from lazyload.storage.base import Folder

RANK_FILE = r"mp_rank_(\d\d|[1-9]\d{2,5})_model_states\.pt"
EXPERT_FILE = r"(?:layer_(\d{1,6})_)?expert_(\d{1,6})_mp_rank_(\d{2,6})_model_states\.pt"


def rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02d}_model_states.pt"


def detect(folder: Folder, query: Query) -> Layout | None:
    found = {int(match[1]) for match in folder.matches(RANK_FILE)}
    if not found:
        return None
    layout = DeepSpeed(folder, query, found)
    stamp = layout.probe.files[0].stamp
    if stamp is None:
        return layout
    ours = Converted(folder, query, [[rank_file(rank)] for rank in range(layout.world_size)], stamp)
    ours.tag = folder.name
    return ours


def lacks_experts(name: str, shard: Shard) -> bool:
    return bool(re.fullmatch(RANK_FILE, name) and _expert_counts(shard))


def _expert_counts(shard: Shard) -> object:
    """A lone number counts only beside DeepSpeed's router: a trainer may save its own."""
    counts = (as_mapping(shard.files[0].payload) or {}).get("num_experts")
    has_router = any("deepspeed_moe." in name for name in shard.tensors)
    return counts if members(counts) or has_router else None


class DeepSpeed(Layout):
    """DeepSpeed records no rules, so the model is recognised by its config and its shapes."""

    family = "DeepSpeed"

    def __init__(self, folder: Folder, query: Query, found: set[int]) -> None:
        super().__init__(folder, query)
        self.tag = folder.name
        rank = nearest(found, query)
        shard = self.shard(rank)
        config = self.settings("model_config.json")
        derived = None
        if glm.recognises(shard.tensors, config):
            self.family, derived = glm.FAMILY, glm.saved_degree(shard.tensors)
        elif sat.recognises(shard.tensors):
            self.family, self.linear = sat.FAMILY, sat.LINEAR
        stamp = shard.files[0].stamp
        if stamp and len(found) < stamp.world_size:
            refuse_unfinished(folder.parent)
        # A config is often copied along unchanged with converted shards, so it comes last.
        recorded = shard.others.get("mp_world_size"), derived, config.get("model_parallel_size")
        self.world_size = count_ranks(folder, found, rank_file, *recorded)

    def read_shard(self, index: int) -> Shard:
        source = self.folder.file(rank_file(index))
        payload = as_mapping(self.query.open(source).payload) or {}
        is_empty = "module" in payload and not any(map(payload.get, WRAPPER_KEYS))
        if self.query.key is None and is_empty:
            raise CheckpointError(
                f"{source.name} holds no tensors under 'module'. A pipeline's weights are in "
                "layer_*-model_states.pt files, which are missing from this folder."
            )
        shard = self.read_weights(source)
        names = self._expert_files(index, _expert_counts(shard))
        if not names:
            return shard
        files = self.query.open_all(self.folder, names)
        return unite(self.name, [shard, *(_expert(file, shard.key) for file in files)])

    def _expert_files(self, rank: int, counts: object) -> list[str]:
        """`counts` has each layer's number of experts, or in old releases one for all layers."""
        found: dict[tuple[int, int], dict[int, str]] = {}
        for match in self.folder.matches(EXPERT_FILE):
            found.setdefault((int(match[1] or -1), int(match[2])), {})[int(match[3])] = match[0]
        stated = dict(enumerate(members(counts) or ())) or {-1: counts}
        totals = {layer: positive(count) or 0 for layer, count in stated.items()}
        if not any(totals.values()):
            totals = {layer: expert + 1 for layer, expert in sorted(found)}
        # Either each model-parallel rank has a slice of every expert, or one has the whole of it.
        is_cut = any(len(ranks) > 1 for ranks in found.values())
        for layer, expert in ((n, e) for n, total in totals.items() for e in range(total)):
            ranks = found.get((layer, expert), {})
            if rank not in ranks and (is_cut or not ranks):
                stem = f"expert_{expert}" if layer < 0 else f"layer_{layer}_expert_{expert}"
                raise CheckpointError(
                    f"{self.name} is missing {stem}_{rank_file(rank)}, which holds one of the "
                    "model's experts. Download or copy it."
                )
        own = sorted(place for place in found if place[1] < totals.get(place[0], 0))
        return [found[place][rank] for place in own if rank in found[place]]

    def rule_table(self) -> RuleTable:
        tensors, config = self.probe.tensors, self.settings("model_config.json")
        if self.family == glm.FAMILY:
            return glm.rules(tensors, config)
        return sat.rules(tensors, config) if self.family == sat.FAMILY else {}


def _expert(file: TensorFile, key: str) -> Shard:
    """Its file is a bare dict of what would lie under `module`."""
    prefix, tensors = f"{key}." if key else "", select(file, "").tensors
    named = {f"module.{name}": tensor for name, tensor in tensors.items()}
    own = {name[len(prefix) :]: t for name, t in named.items() if name.startswith(prefix)}
    return Shard(own, [file], roots=[own])
