"""What `convert` wrote. Each file carries its own rank and rules."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Mapping, Sequence

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Source
from lazyload.errors import CheckpointError
from lazyload.formats.payload import Shard, select
from lazyload.formats.safetensors import restore_ties
from lazyload.formats.stamp import Stamp
from lazyload.layouts import neox_settings
from lazyload.layouts.base import Layout, Query, count_ranks, nearest, unite
from lazyload.rules import Rule
from lazyload.storage.base import Folder
from lazyload.storage.names import WORK_FOLDER

RANK_FILE = r"rank-(\d{5})-of-(\d{5})\.safetensors"


def rank_file(rank: int, world_size: int) -> str:
    return f"rank-{rank:05d}-of-{world_size:05d}.safetensors"


def refuse_unfinished(folder: Folder) -> None:
    if folder.has(WORK_FOLDER):
        raise CheckpointError(
            f"{folder.path} is incomplete: the conversion or save that writes it has not finished. "
            "Run it again; `lazyload convert` resumes."
        )


def detect(folder: Folder, query: Query) -> Layout | None:
    matches = folder.matches(RANK_FILE)
    if not matches:
        return None
    degree = int(matches[0][2])
    found = [int(match[1]) for match in matches if int(match[2]) == degree]
    if len(found) < len(matches):
        raise _mixed(folder, next(match[0] for match in matches if int(match[2]) != degree))
    if len(found) < degree:
        refuse_unfinished(folder)
    count_ranks(folder, found, lambda rank: rank_file(rank, degree), degree)
    names = [[rank_file(rank, degree)] for rank in range(degree)]
    source = folder.file(names[nearest(found, query)][0])
    stamp = query.open(source).stamp
    if stamp is None:
        raise CheckpointError(
            f"{source.name} has lost lazyload's metadata, so its rules are not known. Convert the "
            "source again, or pass this file alone."
        )
    return Converted(folder, query, names, stamp)


class Converted(Layout):
    def __init__(
        self, folder: Folder, query: Query, names: Sequence[Sequence[str]], stamp: Stamp
    ) -> None:
        """`names` has each rank's files, and `stamp` is from any of them."""
        super().__init__(folder, query)
        self.family, self.world_size = stamp.family, len(names)
        self.conversion = stamp.conversion
        self._names = names

    def read_shard(self, index: int) -> Shard:
        files = self.query.open_all(self.folder, self._names[index])
        shards = [select(file, self.query.key) for file in files]
        for part, shard in enumerate(shards):
            file = shard.files[0]
            if file.stamp is None or file.stamp.conversion != self.conversion:
                raise _mixed(self.folder, file.source.name)
            said = file.stamp.rank, file.stamp.world_size, file.stamp.part, file.stamp.parts
            if said != (index, self.world_size, part, len(shards)):
                raise CheckpointError(
                    f"{file.source.name} says that it is rank {said[0]} of {said[1]}, part "
                    f"{said[2] + 1} of {said[3]}. The other files are missing, or it was renamed."
                )
        whole = unite(self.name, shards)
        ties = {n: first for f in whole.files if f.stamp for n, first in f.stamp.ties.items()}
        return replace(whole, tensors=restore_ties(whole.tensors, ties))

    def rule_for(self, name: str) -> Rule | None:
        return self._stamps[name].rules.get(name) if name in self._stamps else None

    def is_linear(self, name: str) -> bool:
        return name in self._stamps and name in self._stamps[name].linear

    def correct_configs(
        self, files: Mapping[str, Source], world_size: int, dtype: DType | None
    ) -> dict[str, Source | bytes]:
        corrected = super().correct_configs(files, world_size, dtype)
        if neox_settings.FILE_NAME in files:
            settings = neox_settings.read([files[neox_settings.FILE_NAME]])
            corrected[neox_settings.FILE_NAME] = neox_settings.write(settings, world_size)
        return corrected

    @cached_property
    def _stamps(self) -> dict[str, Stamp]:
        """By the names of their tensors."""
        return {name: f.stamp for f in self.probe.files if f.stamp for name in f.stamp.crcs}


def _mixed(folder: Folder, name: str) -> CheckpointError:
    return CheckpointError(
        f"{folder.path} mixes files of different conversions; {name} does not belong with the "
        "rest. Convert the source again, with --force."
    )
