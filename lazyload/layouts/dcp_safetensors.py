"""A distributed checkpoint as torch's HuggingFaceStorageWriter saves it: slices, with no index."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterable

from lazyload.core.expression import Expression, Piece, join
from lazyload.core.manifest import Shape
from lazyload.core.text import listing
from lazyload.errors import CheckpointError
from lazyload.formats.payload import Shard, select
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.unpickler import check_size
from lazyload.layouts.base import Layout, Query, count_ranks
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.dcp import tiles
from lazyload.layouts.huggingface import splits
from lazyload.layouts.parts import check_last_rank, saved_offsets
from lazyload.rules import RuleTable
from lazyload.storage.base import Folder

FILE = r"shard-(?!0{5})(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors"


def detect(folder: Folder, query: Query) -> Layout | None:
    found = {(int(m[1]) - 1, int(m[2]), int(m[3])) for m in folder.matches(FILE)}
    return SlicedSafetensors(folder, query, found) if found else None


def has_several_ranks(names: Iterable[str]) -> bool:
    """The first rank's slices begin at 0, so only the files beside it tell what they are."""
    return len({match[1] for match in (re.fullmatch(FILE, name) for name in names) if match}) > 1


class SlicedSafetensors(Layout):
    family = "torch.distributed.checkpoint in safetensors"

    def __init__(self, folder: Folder, query: Query, found: set[tuple[int, int, int]]) -> None:
        """`found` has each file's rank, its part, and the number of parts."""
        super().__init__(folder, query)
        self._places = sorted(place[:2] for place in found)
        self._parts, *others = {parts for _, _, parts in found}
        if others:
            raise CheckpointError(
                f"{folder.path} holds shard-* files of several checkpoints. Keep only one's."
            )
        count_ranks(folder, {rank for rank, _ in self._places}, lambda r: f"shard-{r + 1:05d}-*")

    def read_shard(self, index: int) -> Shard:
        files = self.query.open_all(self.folder, [self._file(*place) for place in self._places])
        slices: dict[str, dict[tuple[Shape, Shape], Piece]] = {}
        for file in files:
            offsets = saved_offsets(file)
            for name, tensor in select(file, "", may_be_empty=True).tensors.items():
                if name not in offsets or len(offsets[name]) != len(tensor.shape):
                    raise self._unfit(name, f"{file.source.name} does not say where its slice lies")
                piece = Piece(offsets[name], tensor)  # replicas count once
                slices.setdefault(name, {}).setdefault((piece.origin, tensor.shape), piece)
        self._check_parts(files)
        tensors = {name: self._assemble(name, [*own.values()]) for name, own in slices.items()}
        if self.query.key != "" and not check_last_rank(
            self.name, tensors, self.settings(HF_CONFIG)
        ):
            self.notes.append(
                f"joined the slices of ranks 1 to {self._places[-1][0] + 1}. The files do not "
                "record their number, so check that no later rank's are lost"
            )
        records = [record for file in files for record in file.records]
        whole = TensorFile(files[0].source, tensors, records)
        shard = select(whole, self.query.key, self.query.may_be_empty)
        return replace(shard, files=[replace(file, annotations=None) for file in files])

    def rule_table(self) -> RuleTable:
        return splits.rules(self)

    def _file(self, rank: int, part: int) -> str:
        return f"shard-{rank + 1:05d}-model-{part:05d}-of-{self._parts:05d}.safetensors"

    def _check_parts(self, files: list[TensorFile]) -> None:
        """A rank writes no file for a part of which it holds nothing, such as a lone norm."""
        held = {place: saved_offsets(file).values() for place, file in zip(self._places, files)}
        cutting = {rank for (rank, _), origins in held.items() if any(map(any, origins))}
        wide = {part for (_, part), origins in held.items() if any(len(o) > 1 for o in origins)}
        absent = set(range(1, self._parts + 1)) - {part for _, part in held}
        lost = {(rank, part) for rank in cutting for part in wide} - held.keys()
        lost.update((0, part) for part in absent)
        if lost:
            raise CheckpointError(
                f"{self.name} is missing {listing(self._file(*place) for place in sorted(lost))}. "
                "Download or copy what is missing."
            )

    def _assemble(self, name: str, pieces: list[Piece]) -> Expression:
        filled = [piece for piece in pieces if piece.tensor.nbytes]
        if not filled:
            return pieces[0].tensor
        if len({(tensor.dtype, len(origin)) for origin, tensor in filled}) > 1:
            raise self._unfit(name, "they differ in dtype or in their axes")
        ends = [[start + n for start, n in zip(origin, t.shape)] for origin, t in filled]
        shape = tuple(map(max, zip(*ends)))
        check_size(self.name, shape, filled[0].tensor.dtype)
        if not tiles(filled, shape):
            raise self._unfit(name, "they overlap, or leave a part missing")
        return join(filled[0].tensor, shape, filled)

    def _unfit(self, name: str, why: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name}: the ranks' slices of {name!r} do not make up a whole: {why}. Some files "
            "may be lost, or from another checkpoint."
        )
