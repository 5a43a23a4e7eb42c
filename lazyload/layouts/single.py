"""One file, with every tensor as stored."""

from __future__ import annotations

import posixpath
import re
from functools import cached_property

from lazyload.core.manifest import Source
from lazyload.core.text import log
from lazyload.formats.payload import Shard
from lazyload.layouts import glm, sat
from lazyload.layouts.base import Layout, Query, positive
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
        if re.match(r"zero_pp_rank_\d+_mp_rank_\d+_model", posixpath.basename(source.name)):
            log.warning(
                "%s holds only placeholders for ZeRO-3's weights. Pass its folder.",
                source.name,
            )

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
