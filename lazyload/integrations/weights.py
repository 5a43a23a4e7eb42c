"""The files that a framework has chosen, as lazy tensors."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Iterable, Mapping

from lazyload.api.lazy import as_lazy
from lazyload.core.collector import collector_paused
from lazyload.core.text import log
from lazyload.engine.engine import ReadOptions
from lazyload.formats import open_file
from lazyload.formats.payload import select
from lazyload.planning.specs import Target, TensorSpecs, make_specs
from lazyload.storage.base import Folder
from lazyload.storage.locate import folder_around

if TYPE_CHECKING:
    import torch

    from lazyload.lazy.state_dict import LazyStateDict


@dataclass
class Weights:
    reading: ReadOptions
    progress: bool | None
    remote: Mapping[str, tuple[Folder, str]] = field(default_factory=dict)  # by their stubs
    _warned: set[str] = field(default_factory=set)

    def open(self, files: Iterable[str], progress: bool = True) -> LazyStateDict:
        """In the order of the frameworks' own loaders, where a later file wins."""
        paths = map(os.path.abspath, files)
        places = [self.remote.get(p) or (folder_around(p), os.path.basename(p)) for p in paths]
        specs: TensorSpecs = {}
        with collector_paused():
            for found in places[0][0].for_each(_specs_of, places):
                specs.update(found)
            return as_lazy(specs, self.reading, self.progress if progress else False)

    def are_remote(self, files: Iterable[str]) -> bool:
        return any(os.path.abspath(file) in self.remote for file in files)

    def read_whole(self, files: Iterable[str]) -> dict[str, torch.Tensor]:
        from lazyload.lazy.tensor import materialize

        with self.open(files) as lazies:
            materialize(lazies.values())
        return dict(lazies)

    def warn_of(self, option: str) -> None:
        if option not in self._warned:
            self._warned.add(option)
            log.warning(
                "lazyload can't stream with %s, so this load takes the usual memory.", option
            )


def _specs_of(place: tuple[Folder, str]) -> TensorSpecs:
    folder, name = place
    source = folder.file(name)
    tensors = select(open_file(source), "", may_be_empty=True).tensors
    if name.endswith(".safetensors"):
        tensors = dict(sorted(tensors.items()))
    return make_specs(source.name, tensors, Target(), lambda _: False)
