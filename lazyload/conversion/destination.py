"""The files that are to be written, and what they replace. Nothing here changes a file."""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection, Iterator

from lazyload.core.manifest import Source
from lazyload.errors import CheckpointError
from lazyload.formats import open_file
from lazyload.formats.stamp import Stamp
from lazyload.layouts import converted, deepspeed, megatron
from lazyload.layouts.huggingface.files import ADAPTER, DIFFUSERS, MODEL, index_file
from lazyload.storage.local import LOCAL
from lazyload.storage.names import WORK_FOLDER

_WEIGHTS = re.compile(
    rf"({MODEL}|{DIFFUSERS}|{ADAPTER})(-\d{{5}}-of-\d{{5}})?\.safetensors|{converted.RANK_FILE}"
)


@dataclass(frozen=True)
class Destination:
    """Names are paths relative to `folder`."""

    path: Path
    is_file: bool
    weights: dict[str, int] = field(default_factory=dict)  # each file's size
    side_files: dict[str, Source | bytes] = field(default_factory=dict)
    # What makes a loader see the checkpoint: an index, `latest`, or model_index.json.
    indexes: dict[str, Source | bytes] = field(default_factory=dict)
    stems: dict[str, str] = field(default_factory=dict)  # by each folder that gets a model
    keeps_others: bool = False  # an adapter may join its base, and a model its trainer's steps

    @property
    def folder(self) -> Path:
        return self.path.parent if self.is_file else self.path

    @property
    def work_folder(self) -> Path:
        name = os.fsencode(self.path.name)[:200].decode(errors="ignore")
        prefix = f".{name}" if self.is_file else ""
        return self.folder / f"{prefix}{WORK_FOLDER}"

    @property
    def names(self) -> list[str]:
        return [*self.weights, *self.side_files, *self.indexes]

    def check(self) -> None:
        if self.path.exists() and self.path.is_dir() == self.is_file:
            wanted = "file" if self.is_file else "folder"
            raise CheckpointError(
                f"{self.path} already exists, and is not a {wanted}. Choose another name."
            )
        top = self.folder.resolve()
        for name in {*self.stems, *map(posixpath.dirname, self.side_files)}:
            folder = (self.folder / name).resolve()
            if top not in (folder, *folder.parents):
                raise CheckpointError(
                    f"{self.folder / name} is a link that leads outside the destination. Remove "
                    "it, or choose another destination."
                )

    def earlier_files(self, keep: Collection[Path] = ()) -> list[Path]:
        """An earlier checkpoint's files, each index before its weights. Only these are removed."""
        if self.is_file:
            return [self.path] if LOCAL.exists(str(self.path)) and self.path not in keep else []
        models = [(self.folder / name, stem) for name, stem in {"": "", **self.stems}.items()]
        return [path for model in models for path in self._earlier_in(*model, keep)]

    def _earlier_in(self, folder: Path, stem: str, keep: Collection[Path]) -> Iterator[Path]:
        """Of another library's names and of other steps, only files that lazyload wrote."""
        weights, stems, replaces_others = set(), {stem}, not self.keeps_others
        # Rank files have no stem. They are a model's, which an adapter does not replace.
        own = (stem, None) if replaces_others or stem in (MODEL, DIFFUSERS) else (stem,)
        for path in set(folder.glob("*")) - {self.folder / name for name in self.side_files}:
            match = _WEIGHTS.fullmatch(path.name)
            if match and (match[1] in own or (replaces_others and read_stamp(path))):
                weights.add(path)
                stems.add(match[1] or stem)
        steps = {(self.folder / name).parent for name in self.weights}
        for path in folder.glob("*/mp_rank_*") if replaces_others else ():
            is_rank = re.fullmatch(deepspeed.RANK_FILE, path.name)
            if is_rank and (path.parent in steps or read_stamp(path)):
                weights.add(path)
        weights.difference_update(keep)
        rewritten = {self.folder / name for name in self.indexes}
        trackers = ("latest", megatron.TRACKER) if replaces_others else ()
        for name in (*trackers, *map(index_file, sorted(stems))):
            if (folder / name).is_file() and (weights or folder / name not in rewritten):
                yield folder / name
        yield from sorted(weights)


def read_stamp(path: Path) -> Stamp | None:
    """None unless it is a whole file that lazyload wrote."""
    with suppress(CheckpointError):
        return open_file(LOCAL.stat(str(path))).stamp
    return None


def file_state(path: Path) -> tuple[int, int, int] | None:
    """It survives a rename, and tells a file from one that took its place."""
    with suppress(OSError):
        status = path.lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
