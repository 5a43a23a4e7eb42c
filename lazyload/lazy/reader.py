"""Fills real tensors from recipes, through one engine that stays warm."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from typing import Iterator, Sequence

import torch

from lazyload.core.limits import MIB
from lazyload.core.manifest import Record, Shape, Stored
from lazyload.core.text import counted, log, size
from lazyload.core.views import boxes, crop, storage_order, unless_contiguous
from lazyload.engine.engine import Engine, ReadOptions
from lazyload.engine.progress import Progress
from lazyload.engine.words import Move
from lazyload.errors import CheckpointError, Overflow
from lazyload.lazy.recipe import Part, Recipe
from lazyload.planning.checks import is_nearly_whole
from lazyload.planning.planner import plan_reads
from lazyload.planning.requests import Medium, Place, Request, request_whole
from lazyload.planning.route import is_direct
from lazyload.planning.specs import TensorSpec, TensorSpecs, distinct
from lazyload.runtime import devices, memory, places
from lazyload.runtime.cast import cast_refusal, check_range
from lazyload.runtime.execute import Executor

BLOCK_BYTES = 4 * MIB


class Reader:
    """With `is_strict`, casts follow load_into's rules. Otherwise they follow torch's."""

    def __init__(
        self, specs: TensorSpecs, options: ReadOptions, progress: Progress, is_strict: bool = False
    ) -> None:
        self.is_strict, self.unknown_operations = is_strict, 0
        self._specs, self._options, self._progress = specs, options, progress
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._engine: Engine | None = None
        self._is_closed, self._read_bytes, self._checked_bytes = False, 0, 0
        self._bytes_by_record: dict[Record, int] = defaultdict(int)
        self._host_sink = devices.sink_for(devices.CPU)

    def fill(self, jobs: Sequence[tuple[Recipe, torch.Tensor]]) -> None:
        """Each target has its recipe's shape and dtype, and memory that is known to be there."""
        moves: dict[torch.device, list[Move]] = defaultdict(list)
        staged = []
        for recipe, target in jobs:
            device, itemsize = target.device, target.element_size()
            medium = places.medium_of(device)
            strides = tuple([stride * itemsize for stride in target.stride()])
            for part in recipe.parts:
                origin, view, casts, name = part
                dtype = casts[0] if casts else view.dtype
                kept = unless_contiguous(view.shape, strides, itemsize)
                self._count(view)
                if len(casts) < 2 and is_direct(view, dtype, None, Place(medium, "", kept)):
                    address = target.data_ptr() + sum(map(int.__mul__, origin, strides))
                    moves[device].append((name, view, dtype, address, kept))
                else:
                    staged.append((part, target))
        try:
            with self._warm_engine() as engine:
                for device, group in moves.items():
                    devices.await_stream(device, engine.idle)
                    engine.move(group, devices.sink_for(device))
        except Overflow as error:
            if self.is_strict:
                raise
            log.warning("%s As in torch, such values become infinite.", error)
            staged = [(part, target) for recipe, target in jobs for part in recipe.parts]
        for part, target in staged:
            with self._warm_engine() as engine:
                self._stage(engine, part, target)

    def fill_run(self, name: str, view: Stored, target: torch.Tensor) -> None:
        """The usual copy, at a fraction of `fill`'s cost: a run of bytes as they are, to a run."""
        engine = self._enter()
        try:
            self._count(view)
            if not target.is_cpu:
                devices.await_stream(target.device, engine.idle)
            sink = self._host_sink if target.is_cpu else devices.sink_for(target.device)
            engine.move([(name, view, view.dtype, target.data_ptr(), None)], sink)
        except BaseException:
            self._drop_engine()
            raise
        finally:
            self._leave()

    def read_whole(self, spec: TensorSpec, device: torch.device) -> torch.Tensor:
        """For values that are computed on the way, and so have no recipe."""
        plan = plan_reads(self._specs, [Request(spec.name, spec.dtype, places.new_place(device))])
        tensors = places.allocate([spec], device)
        with self._warm_engine() as engine:
            Executor(engine, plan.requests).run(plan.reads, tensors, finish=False)
        return tensors[0]

    def check_cast(self, recipe: Recipe, target: torch.dtype) -> None:
        for _, view, casts, name in recipe.parts[:1] if self.is_strict else ():
            source = (view.dtype, *casts)[-1]
            if refusal := cast_refusal(source, target):
                raise CheckpointError(
                    f"{name!r} is {source}, and is copied to {target} ({refusal})."
                )

    def finish(self) -> None:
        """Reads what the checksums still lack of the records that were read nearly whole."""
        records = [r for r, nbytes in self._bytes_by_record.items() if is_nearly_whole(r, nbytes)]
        if records:
            with self._warm_engine() as engine:
                engine.finish(records)

    def close(self) -> None:
        """A later read still works, but keeps no file open."""
        with self._lock:
            self._is_closed = True
            self._progress.close()
            self._progress = Progress()
            self._drop_engine()
            if self._read_bytes:
                log.info(
                    "Lazy tensors read %s, and checksums covered %s. %s read a tensor whole.",
                    size(self._read_bytes),
                    size(self._checked_bytes),
                    counted(self.unknown_operations, "unknown operation"),
                )

    @contextmanager
    def _warm_engine(self) -> Iterator[Engine]:
        engine = self._enter()
        try:
            yield engine
        except BaseException:
            self._drop_engine()
            raise
        finally:
            self._leave()

    def _enter(self) -> Engine:
        if self._pid != os.getpid():  # neither the lock nor the engine's buffers survive a fork
            self._lock, self._pid, self._engine = threading.RLock(), os.getpid(), None
        with self._lock:
            if self._engine is None:
                wanted = request_whole(distinct(self._specs), Place(Medium.HOST))
                reads = plan_reads(self._specs, wanted).reads
                self._engine = Engine(reads, self._options, self._progress)
            self._lock.acquire()
            return self._engine

    def _leave(self) -> None:
        try:
            if self._is_closed and self._engine:
                self._engine.rest()
        finally:
            self._lock.release()

    def _drop_engine(self) -> None:
        """A run that was cut short leaves checksums that the same engine can't complete."""
        engine, self._engine = self._engine, None
        if engine:
            self._checked_bytes += engine.checked_bytes
            engine.close()

    def _count(self, view: Stored) -> None:
        self._read_bytes += view.nbytes
        if view.record.crc is not None:
            self._bytes_by_record[view.record] += view.nbytes

    def _stage(self, engine: Engine, part: Part, target: torch.Tensor) -> None:
        origin, view, casts, name = part
        chain = [devices.torch_dtype(dtype, name) for dtype in (view.dtype, *casts)]
        limit = BLOCK_BYTES // max(8, view.dtype.itemsize)
        for box in boxes(view.shape, limit, storage_order(view)):
            block = crop(view, box)
            values = memory.empty(block.shape, chain[0], devices.CPU)
            engine.gather(name, block, view.dtype, values.data_ptr())
            for dtype in chain[1:]:
                if self.is_strict and not cast_refusal(
                    devices.dtype_of(values.dtype) or view.dtype, dtype
                ):
                    check_range(name, values, dtype)
                values = values.to(dtype)
            start: Shape = tuple(at + cut.start for at, cut in zip(origin, box))
            memory.copy_bits(
                values, target[tuple(map(slice, start, map(int.__add__, start, block.shape)))]
            )
