"""One file, with every tensor as stored."""

from __future__ import annotations

import posixpath
import re
from functools import cached_property
from typing import Collection

from lazyload.core.manifest import Source
from lazyload.errors import CheckpointError, NeedsKey
from lazyload.formats.payload import Shard
from lazyload.layouts import dcp_safetensors, deepspeed, glm, rank_files, sat
from lazyload.layouts.base import Layout, Query, positive
from lazyload.layouts.parts import AS_STORED, one_ranks_slices
from lazyload.rules import Rule, RuleTable, Unsettled
from lazyload.storage.base import Folder

RANK_IN_NAME = (
    r"(?:mp_rank_|consolidated\.|layer_\d+-model_)(\d{2,5})(?!\d)[^/]*(?:/model_\w*rng\.pt)?$"
)


class SingleFile(Layout):
    family = "single file"

    def __init__(self, source: Source, folder: Folder, query: Query) -> None:
        super().__init__(folder, query)
        self.name = source.name
        self._shard = self.read_weights(source)
        self._stamp = stamp = self._shard.files[0].stamp
        self._is_glm = glm.recognises(self._shard.tensors, {})
        numbered = re.search(RANK_IN_NAME, source.name)
        if stamp:
            self.lone_shard, self.lone_degree = stamp.rank, stamp.world_size
        else:
            self.lone_shard = int(numbered[1]) if numbered else None
            derived = glm.saved_degree(self._shard.tensors) if self._is_glm else None
            self.lone_degree = positive(self._shard.others.get("mp_world_size")) or derived
        if query.wants_weights and not stamp:
            self._check_siblings(posixpath.basename(source.name))

    def _check_siblings(self, name: str) -> None:
        if re.fullmatch(dcp_safetensors.FILE, name) and dcp_safetensors.has_several_ranks(
            self._names_beside(name)
        ):
            raise one_ranks_slices(self.name)
        if self.query.key is None and deepspeed.lacks_experts(name, self._shard):
            raise NeedsKey(
                f"{self.name} lacks the model's experts, which DeepSpeed saves in files of their "
                f"own. Pass its folder. {AS_STORED}."
            )
        own = rank_files.parse(name) if self.lone_shard is None else None
        found = rank_files.rank_set(self._names_beside(name), own.template) if own else []
        degree = max((file.degree or file.rank + 1 for file in found), default=1)
        # A torch file that only has a rank in its name is as likely a whole replica.
        if own and degree > 1 and (name.endswith(".safetensors") or own.degree):
            self.is_part, self.lone_shard, self.lone_degree = True, own.rank, degree
            self.notes.append(f"it is a file of rank {own.rank} of {degree}, not the whole model")

    def _names_beside(self, name: str) -> Collection[str]:
        try:
            return self.folder.names
        except CheckpointError:  # a file may be open to a user who can't list its folder
            return [name]

    def read_shard(self, index: int) -> Shard:
        return self._shard

    def rule_table(self) -> RuleTable:
        if not self._is_glm:
            return {}
        # Another model may have GLM's names and shapes, and a config that says so.
        tensors, config = self._shard.tensors, self.settings(sat.CONFIG)
        return (
            glm.rules(tensors, {})
            if glm.recognises(tensors, config)
            else sat.rules(tensors, config)
        )

    @cached_property
    def config_folders(self) -> list[Folder]:
        parent = self.folder.parent
        return [self.folder, parent] if parent.has("latest") else [self.folder]

    def rule_for(self, name: str) -> Rule | None:
        if self.lone_shard or (self.lone_degree or 1) > 1:
            return Unsettled("this file is one rank of several, so pass its folder instead")
        return self._stamp.rules.get(name) if self._stamp else super().rule_for(name)

    def is_linear(self, name: str) -> bool:
        return name in self._stamp.linear if self._stamp else super().is_linear(name)
