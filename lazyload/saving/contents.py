"""The tensors and side files of a folder: a framework's own, or plain weights."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

import torch

from lazyload import lazy
from lazyload.core.expression import Expression
from lazyload.engine.engine import ReadOptions
from lazyload.frameworks.base import Framework
from lazyload.layouts.huggingface.files import MODEL
from lazyload.lazy.expressions import expression_of, lazy_tensors
from lazyload.saving.shards import absent, hold


@dataclass
class Contents:
    models: dict[str, dict[str, Expression]]  # by subfolder
    stem: str = MODEL
    side_files: dict[str, bytes] = field(default_factory=dict)
    max_shard_size: int | str | None = None  # unless the caller gives one
    index_metadata: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # for each file


def pretrained_contents(
    framework: Framework,
    tensors: Mapping[str, Expression],
    real: Mapping[str, torch.Tensor],
    reading: ReadOptions,
    is_first: bool,
) -> Contents:
    """The framework renames and rearranges lazy tensors, whose leaves are the live shards.

    A torch without lazy tensors has no DTensors either, and its frameworks get the `real` ones.
    """
    given = lazy_tensors(tensors, reading) if lazy.is_supported() else dict(real)
    known = {id(given[name]): tensor for name, tensor in tensors.items()}
    first: dict[int, str] = {}
    ties = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}

    def expression(name: str, tensor: torch.Tensor) -> Expression:
        found = known.get(id(tensor)) or expression_of(tensor)
        if found is None:  # the framework has worked it out, on every rank
            held = hold(name, tensor)
            return held.local if is_first else absent(name, held.local, held.shape)
        return found

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        published = framework.publish(dict(given), ties, folder)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        side_files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    stem, models, max_shard_size, index_metadata = published
    made = {
        place: {name: expression(name, tensor) for name, tensor in own.items()}
        for place, own in models.items()
    }
    return Contents(made, stem, side_files, max_shard_size, index_metadata)
