"""Lays out the files of a save. Every rank works out the same ones."""

from __future__ import annotations

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

from lazyload.conversion.destination import Destination
from lazyload.conversion.file_set import encode_index, split_into_files
from lazyload.core.expression import Expression
from lazyload.formats.stamp import SAVED, Stamp
from lazyload.formats.torch_writer import TorchWriter
from lazyload.formats.writers import SafetensorsWriter, Writer
from lazyload.layouts.huggingface.files import ADAPTER, index_file
from lazyload.saving.agreement import digest
from lazyload.saving.contents import Contents

MODEL_CARD = "README.md"


@dataclass(frozen=True)
class Files:
    destination: Destination
    writers: dict[str, Writer]  # by the names in `destination.weights`


def torch_file(path: Path, tensors: Mapping[str, Expression], payload: Any) -> Files:
    return _one_file(path, TorchWriter(tensors, stamp_for(tensors), {}, payload))


def safetensors_file(path: Path, tensors: Mapping[str, Expression]) -> Files:
    return _one_file(path, SafetensorsWriter(tensors, stamp_for(tensors), {}))


def folder_of(path: Path, contents: Contents, max_bytes: int | None) -> Files:
    """As the libraries do, it writes no index for one file. peft reads none at all."""
    stem, writers = contents.stem, {}
    destination = Destination(path, False, {}, dict(contents.side_files), keeps_others=True)
    if os.path.lexists(path / MODEL_CARD):  # its author's text is worth more than peft's template
        destination.side_files.pop(MODEL_CARD, None)
    for folder, tensors in contents.models.items():
        files = split_into_files(tensors, max_bytes, stem) if max_bytes and stem != ADAPTER else {}
        if len(files) > 1:
            index = encode_index(tensors, files, **contents.index_metadata, **contents.metadata)
            destination.indexes[posixpath.join(folder, index_file(stem))] = index
        else:
            files = {f"{stem}.safetensors": list(tensors)}
        whole = layout_digest(tensors)
        for part, (file, names) in enumerate(files.items()):
            own = {name: tensors[name] for name in names}
            stamp = stamp_for(own, part, len(files), whole)
            writers[posixpath.join(folder, file)] = SafetensorsWriter(own, stamp, contents.metadata)
        destination.stems[folder] = stem
    destination.weights.update((name, writer.nbytes) for name, writer in writers.items())
    return Files(destination, dict(writers))


def stamp_for(
    tensors: Mapping[str, Expression], part: int = 0, parts: int = 1, of: str = ""
) -> Stamp:
    """Names with one expression are tied."""
    first: dict[int, str] = {}
    ties = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    ties = {name: other for name, other in ties.items() if other != name}
    return Stamp(
        of or layout_digest(tensors), SAVED, 0, 1, part, parts, None, {}, {}, frozenset(), ties
    )


def layout_digest(tensors: Mapping[str, Expression]) -> str:
    return digest([(name, *tensor[:2]) for name, tensor in tensors.items()])


def _one_file(path: Path, writer: Writer) -> Files:
    return Files(Destination(path, True, {path.name: writer.nbytes}), {path.name: writer})
