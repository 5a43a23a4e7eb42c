"""One branch of a checkpoint's tree, taken as the weights."""

from __future__ import annotations

from typing import Any, Callable

from lazyload.formats.payload import Shard
from lazyload.formats.tree.flatten import Flattener
from lazyload.layouts.base import Layout
from lazyload.rules import Rule


class Subtree(Layout):
    """Lets several modules load from one opening. `pick` finds the branch in a shard's tree."""

    def __init__(self, whole: Layout, name: str, pick: Callable[[Any], Any]) -> None:
        super().__init__(whole.folder, whole.query)
        self.name, self.family, self.world_size = name, whole.family, whole.world_size
        self.lone_shard, self.lone_degree = whole.lone_shard, whole.lone_degree
        self.config_folders = whole.config_folders
        self._whole, self._pick = whole, pick

    def read_shard(self, index: int) -> Shard:
        root = self._pick(self._whole.tree(index))
        roots = [root] if isinstance(root, dict) else []
        return Shard(
            Flattener(self.name).flatten(root, self.query.resolve), (), roots=roots, payload=root
        )

    def rule_for(self, name: str) -> Rule | None:
        return self._whole.rule_for(name)

    def is_linear(self, name: str) -> bool:
        return self._whole.is_linear(name)
