"""The files that a framework has chosen, as lazy tensors."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

from lazyload.api.lazy import as_lazy
from lazyload.core import totals
from lazyload.core.collector import collector_paused
from lazyload.core.text import log
from lazyload.engine.engine import ReadOptions
from lazyload.errors import CheckpointError
from lazyload.formats import open_file
from lazyload.formats.payload import select
from lazyload.integrations.stub_snapshot import Stubs, download
from lazyload.planning.specs import Target, TensorSpecs, distinct_bytes, make_specs
from lazyload.storage.base import Folder
from lazyload.storage.locate import folder_around

if TYPE_CHECKING:
    import torch

    from lazyload.lazy.state_dict import LazyStateDict


class _NotFlat(CheckpointError):
    """A pickled file holds more than a dict of tensors, so our names are not the framework's."""


@dataclass
class Weights:
    """With `is_strict`, lazyload was called by name, and a checkpoint that it refuses is an error.

    Without, it stands in for somebody else's call, and leaves such a checkpoint to that code.
    """

    reading: ReadOptions
    progress: bool | None
    is_strict: bool = False
    stubs: Stubs = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    was_asked: bool = field(default=False, init=False)  # whether a model came for its weights

    def open(self, files: Iterable[str]) -> LazyStateDict:
        return self._as_lazy(self._specs(files, must_be_flat=False), self.progress)

    def peek(self, file: str) -> LazyStateDict | None:
        """For names, shapes and dtypes. None if the framework must read the file by itself."""
        try:
            return self._as_lazy(self._specs([file]), progress=False)
        except CheckpointError as error:
            self._leave_to_framework([file], self._obstacle_in(error))
            return None

    def open_for(
        self,
        model: torch.nn.Module,
        files: Sequence[str],
        quantizer: Any,
        device_map: Mapping[str, Any] | None,
        obstacle: str | None,
        streams_quantizer: bool = False,
    ) -> LazyStateDict | None:
        """None if the framework's own loader must run. Remote files have then been downloaded."""
        from lazyload.integrations.obstacles import fits_host, refuse_quantized

        self.was_asked = True
        if quantizer is not None and not streams_quantizer:
            obstacle = f"the quantizer {type(quantizer).__name__}"
        else:
            try:
                specs = self._specs(files)
                if quantizer is None:
                    refuse_quantized(model, str(self._place_of(files[0])[0].path), specs)
            except CheckpointError as error:
                obstacle = self._obstacle_in(error)
        if "disk" in (device_map or {}).values():
            obstacle = obstacle or "offloading to disk"
        # What is quantized on the way can't be a mapping of the files, and its size is not known.
        may_map = not self.is_strict and (quantizer is None or quantizer.pre_quantized)
        if may_map and not (obstacle or fits_host(model, device_map)):
            obstacle = "a model that is larger than the host's free memory"  # it may map the files
        if obstacle:
            self._leave_to_framework(files, obstacle)
            totals.add(other_bytes=sum(map(os.path.getsize, filter(os.path.isfile, files))))
            return None
        totals.add(distinct_bytes(specs))
        return self._as_lazy(specs, self.progress)

    def warn_of(self, obstacle: str) -> None:
        if obstacle not in self.warned:
            self.warned.add(obstacle)
            log.warning(
                "lazyload can't stream with %s, so this load takes the usual memory.", obstacle
            )

    def _leave_to_framework(self, files: Iterable[str], obstacle: str) -> None:
        self.warn_of(obstacle)
        download(self.stubs, files)

    def _obstacle_in(self, error: CheckpointError) -> str:
        if self.is_strict and not isinstance(error, _NotFlat):
            raise error
        return f"this checkpoint ({str(error).rstrip('.')})"

    def _as_lazy(self, specs: TensorSpecs, progress: bool | None) -> LazyStateDict:
        with collector_paused():
            lazies = as_lazy(specs, self.reading, progress)
        for name, spec in specs.items():
            strides = getattr(spec.tensor, "byte_strides", None)
            if strides:
                is_tied = spec.name != name
                lazies[name] = lazies[spec.name] if is_tied else _strided(lazies[name], strides)
        return lazies

    def _specs(self, files: Iterable[str], must_be_flat: bool = True) -> TensorSpecs:
        """In the order of the frameworks' own loaders, where a later file wins."""
        places = list(map(self._place_of, files))
        specs: TensorSpecs = {}
        with collector_paused():
            for found in places[0][0].for_each(partial(_specs_of, must_be_flat), places):
                specs.update(found)
        return specs

    def _place_of(self, file: str) -> tuple[Folder, str]:
        path = os.path.abspath(file)
        return self.stubs.get(path) or (folder_around(path), os.path.basename(path))


def _specs_of(must_be_flat: bool, place: tuple[Folder, str]) -> TensorSpecs:
    folder, name = place
    file = open_file(folder.file(name))
    tensors = select(file, "", may_be_empty=True).tensors
    if name.endswith(".safetensors"):
        tensors = dict(sorted(tensors.items()))
    elif must_be_flat and not (isinstance(file.payload, dict) and {*file.payload} == {*tensors}):
        raise _NotFlat(f"{file.source.name} holds more than a dict of tensors.")
    return make_specs(file.source.name, tensors, Target(), lambda _: False)


def _strided(lazy: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """With its axes laid out as they were saved. A matrix product's rounding can depend on that."""
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return lazy.permute(order).contiguous().permute([order.index(a) for a in range(len(order))])
