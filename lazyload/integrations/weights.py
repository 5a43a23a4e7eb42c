"""The files that a framework has chosen, as lazy tensors."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Iterable, Sequence

from lazyload.api.lazy import as_lazy
from lazyload.core.collector import collector_paused
from lazyload.core.text import listing, log
from lazyload.engine.engine import ReadOptions
from lazyload.errors import CheckpointError
from lazyload.formats import open_file
from lazyload.formats.payload import select
from lazyload.integrations.stub_snapshot import Stubs, download
from lazyload.planning.specs import Target, TensorSpecs, make_specs
from lazyload.quantization.packed import packed_names
from lazyload.storage.base import Folder
from lazyload.storage.locate import folder_around

if TYPE_CHECKING:
    import torch

    from lazyload.lazy.state_dict import LazyStateDict


@dataclass
class Weights:
    reading: ReadOptions
    progress: bool | None
    stubs: Stubs = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def open(self, files: Iterable[str], progress: bool = True) -> LazyStateDict:
        return self._as_lazy(self._specs(files), self.progress if progress else False)

    def open_for(
        self, model: torch.nn.Module, files: Sequence[str], quantizer: object, obstacle: str | None
    ) -> LazyStateDict | None:
        """None if the framework's own loader must run. Remote files have then been downloaded."""
        if quantizer is not None:
            obstacle = f"the quantizer {type(quantizer).__name__}"
        else:
            specs = self._specs(files)
            _refuse_quantized(model, self._name_of(files[0]), specs)
            if obstacle is None:
                return self._as_lazy(specs, self.progress)
        self.warn_of(obstacle)
        download(self.stubs, files)
        return None

    def warn_of(self, option: str) -> None:
        if option not in self._warned:
            self._warned.add(option)
            log.warning(
                "lazyload can't stream with %s, so this load takes the usual memory.", option
            )

    def _as_lazy(self, specs: TensorSpecs, progress: bool | None) -> LazyStateDict:
        with collector_paused():
            return as_lazy(specs, self.reading, progress)

    def _specs(self, files: Iterable[str]) -> TensorSpecs:
        """In the order of the frameworks' own loaders, where a later file wins."""
        places = list(map(self._place_of, files))
        specs: TensorSpecs = {}
        with collector_paused():
            for found in places[0][0].for_each(_specs_of, places):
                specs.update(found)
        return specs

    def _place_of(self, file: str) -> tuple[Folder, str]:
        path = os.path.abspath(file)
        return self.stubs.get(path) or (folder_around(path), os.path.basename(path))

    def _name_of(self, file: str) -> str:
        return str(self._place_of(file)[0].path)


def _specs_of(place: tuple[Folder, str]) -> TensorSpecs:
    folder, name = place
    source = folder.file(name)
    tensors = select(open_file(source), "", may_be_empty=True).tensors
    if name.endswith(".safetensors"):
        tensors = dict(sorted(tensors.items()))
    return make_specs(source.name, tensors, Target(), lambda _: False)


def _refuse_quantized(model: torch.nn.Module, source: str, specs: TensorSpecs) -> None:
    """Without a quantizer, a framework would cast such weights to floats and drop their scales."""
    scales = packed_names({name: spec.tensor for name, spec in specs.items()})
    if not scales:
        return
    wanted = set(map(_in_layer, model.state_dict()))
    unserved = wanted - {_in_layer(name) for name in specs if specs[name].dtype.kind == "float"}
    for scale in sorted(scales):
        weight = re.sub(r"(\.weight)?\.[^.]*$", ".weight", scale)
        if _in_layer(weight) in unserved and _in_layer(scale) not in wanted:
            raise CheckpointError(
                f"{source} holds quantized weights, but its config names no quantization, and "
                f"{type(model).__name__} has no place for scales such as {listing([scale])}. Load "
                "the unquantized checkpoint, or restore the config's quantization_config. For "
                "lazyload's int8 and int4, use load_into with a model that has the scales."
            )


def _in_layer(name: str) -> str:
    """A tensor's name from its layer's number on. Frameworks often rename what comes before."""
    return re.sub(r"^.*\.(?=\d+\.)", "", name)
