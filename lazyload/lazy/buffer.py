"""What a lazy tensor and all its views share, as real ones share a storage."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from typing import Any, Callable, NamedTuple, Sequence

import torch

from lazyload.core.manifest import Stored
from lazyload.lazy import lock
from lazyload.lazy import recipe as recipes
from lazyload.lazy.reader import Reader
from lazyload.lazy.recipe import Geometry, Recipe, Tangled
from lazyload.runtime import devices, memory

_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


class Buffer:
    """Its recipe never changes, so a copy is not touched by what happens to its source later."""

    __slots__ = ("count", "device", "dtype", "reader", "real", "source", "tensors")

    def __init__(
        self,
        reader: Reader,
        source: Recipe | Callable[[torch.device], torch.Tensor],
        count: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.reader, self.source, self.count = reader, source, count
        self.dtype, self.device = dtype, device
        self.real: torch.Tensor | None = None  # once something may write to it
        self.tensors: dict[int, Callable[[], Any]] = {}  # weak references, by their tensors' ids

    @property
    def owner(self) -> Buffer:
        return self

    def recipe_for(self, geometry: Geometry) -> Recipe | None:
        if self.real is None and isinstance(self.source, Recipe):
            with suppress(Tangled):
                return recipes.select(self.source, geometry)
        return None

    def read(self) -> torch.Tensor:
        """Flat."""
        if self.real is not None:
            return self.real
        with torch.inference_mode(False):
            if not isinstance(self.source, Recipe):
                return self.source(self.device).view(-1)
            values = memory.empty(self.source.shape, self.dtype, self.device)
        self.reader.fill([(self.source, values)])
        return values.view(-1)


class View(NamedTuple):
    buffer: Buffer
    geometry: Geometry

    def read(self) -> torch.Tensor:
        """With its strides, since some results depend on them. It must not be written."""
        buffer, (shape, strides, _) = self
        if self.covers_buffer or not buffer.recipe_for(self.geometry):
            return buffer.read().as_strided(*self.geometry)
        like = torch.empty_strided(shape, strides, device="meta")
        values = memory.empty(shape, buffer.dtype, buffer.device, memory.empty_like(like).stride())
        self.copy_to(values)
        return values

    @property
    def covers_buffer(self) -> bool:
        return prod(self.geometry.shape) >= self.buffer.count

    def job(self, target: torch.Tensor) -> tuple[Recipe, torch.Tensor] | None:
        """For a target of this shape."""
        buffer = self.buffer
        recipe, dtype = buffer.recipe_for(self.geometry), target.dtype
        if recipe and dtype is not buffer.dtype:
            buffer.reader.check_cast(recipe, dtype)
            known = devices.dtype_of(dtype)
            recipe = recipes.cast(recipe, known) if known else None
        if recipe is None:
            return None
        return recipe, target if recipe.shape == self.geometry.shape else target.view(recipe.shape)

    def copy_run_to(self, target: torch.Tensor) -> bool:
        """Does the copy, if both sides are one run of the same shape and dtype."""
        buffer, (shape, strides, offset) = self
        recipe = buffer.source
        if buffer.real is not None or type(recipe) is not Recipe or len(recipe.parts) != 1:
            return False
        _, (dtype, _, _, record, start, byte_strides, fixes), casts, name = recipe.parts[0]
        if casts or byte_strides or not (target.is_cpu or devices.cuda_target(target.device)):
            return False
        is_alike = (
            target.dtype is buffer.dtype and target.stride() == strides and target.shape == shape
        )
        if not (is_alike and target.is_contiguous()):
            return False
        start += offset * dtype.itemsize
        run = _new(Stored, (dtype, shape, target.nbytes, record, start, None, fixes))
        buffer.reader.fill_run(name, run, target)
        return True

    def copy_to(self, target: torch.Tensor) -> None:
        job = self.job(target)
        if job:
            self.buffer.reader.fill([job])
        else:
            target.copy_(self.buffer.read().as_strided(*self.geometry))


def make_real(buffers: Sequence[Buffer]) -> None:
    """Reads those that are not real yet, in one run for each reader."""
    with lock.tensors, torch.inference_mode(False):
        jobs: dict[Reader, dict[Buffer, tuple[Recipe, torch.Tensor]]] = {}
        for buffer in dict.fromkeys(buffers):
            if buffer.real is None and isinstance(buffer.source, Recipe):
                values = memory.empty(buffer.source.shape, buffer.dtype, buffer.device)
                jobs.setdefault(buffer.reader, {})[buffer] = buffer.source, values
            elif buffer.real is None:
                buffer.real = buffer.read()
        for reader, own in jobs.items():
            reader.fill(list(own.values()))
            for buffer, (_, values) in own.items():
                buffer.real = values.view(-1)
