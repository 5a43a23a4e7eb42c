"""Carries out the requests of lazy tensors, through one executor that stays open."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from typing import Any, Callable, ClassVar, Sequence
from weakref import WeakSet

import torch

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression, cast, unchecked, views_of
from lazyload.core.manifest import Record, Stored
from lazyload.core.text import counted, log, size
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError, Overflow
from lazyload.planning.checks import is_nearly_whole
from lazyload.planning.requests import Request
from lazyload.planning.route import engine_casts
from lazyload.planning.specs import TensorSpec, TensorSpecs, distinct
from lazyload.runtime import devices
from lazyload.runtime.calculate import calculate
from lazyload.runtime.cast import cast_refusal
from lazyload.runtime.sink import TensorSink


class Reader:
    """With `is_strict`, casts follow load_into's rules. Otherwise they follow torch's."""

    live: ClassVar[WeakSet[Reader]] = WeakSet()

    def __init__(
        self, specs: TensorSpecs, options: ReadOptions, progress: Progress, is_strict: bool = False
    ) -> None:
        self.is_strict, self.unknown_operations = is_strict, 0
        self.keeps_rereads = False  # a tensor that operations read twice stays in memory
        self.separates_slices = True  # a slice that is kept gets memory of its own
        self.zeros: Stored | None = None  # one of its tensors, with which `new_zeros` is lazy too
        self._specs, self.options, self._progress = specs, options, progress
        self._lock, self._pid = threading.RLock(), os.getpid()
        self.tensors: dict[int, Callable[[], Any]] = {}  # weak references, by their tensors' ids
        self._executor: Executor | None = None
        self._is_closed, self._read_bytes, self._checked_bytes = False, 0, 0
        self._bytes_by_record: dict[Record, int] = defaultdict(int)
        self.live.add(self)

    @property
    def parts(self) -> frozenset[Reader]:
        """The readers of the checkpoints that its tensors come from."""
        return frozenset([self])

    def specs(self) -> list[TensorSpec]:
        """What all its requests are made from."""
        return distinct(self._specs)

    def fill(self, requests: Sequence[Request], targets: Sequence[torch.Tensor]) -> None:
        """Each target has its request's shape and dtype, and memory that is known to be there."""
        for request in requests:
            for view in views_of(request.tensor):
                self._read_bytes += view.nbytes
                if view.record.crc is not None:
                    self._bytes_by_record[view.record] += view.nbytes
        sink = TensorSink(targets)
        try:
            self._use(lambda executor: executor.run(requests, sink, False))
        except Overflow as error:
            if self.is_strict:
                raise
            log.warning("%s As in torch, such values become infinite.", error)
            again = [request._replace(tensor=unchecked(request.tensor)) for request in requests]
            self._use(lambda executor: executor.run(again, sink, False))

    def cast(self, tensor: Expression, target: torch.dtype) -> Expression | None:
        """The engine checks the casts that it can do at no cost. None for an unknown dtype."""
        dtype = devices.dtype_of(target)
        if dtype is None:
            return None
        is_checked = self.is_strict and not cast_refusal(tensor.dtype, target)
        return cast(tensor, dtype, is_checked or engine_casts(tensor.dtype, dtype))

    def before_whole_read(self, buffer: Any) -> None:
        """An operation is about to read all of a buffer. A subclass may give it memory instead."""

    def check_copy(self, name: str, source: DType, target: torch.dtype) -> None:
        if self.is_strict and (refusal := cast_refusal(source, target)):
            raise CheckpointError(f"{name!r} is {source}, and is copied to {target} ({refusal}).")

    def finish(self) -> None:
        """Reads what the checksums still lack of the records that were read nearly whole."""
        records = [r for r, nbytes in self._bytes_by_record.items() if is_nearly_whole(r, nbytes)]
        if records:
            self._use(lambda executor: executor.engine.finish(records))

    def reopen(self) -> None:
        """The next read starts a new engine. What the checksums had summed goes with this one."""
        with self._own_lock():
            self._bytes_by_record.clear()
            self._drop_executor()

    def close(self) -> None:
        """A later read still works, but keeps no file open."""
        with self._own_lock():
            self._is_closed = True
            self._progress.close()
            self._progress = Progress()
            self._drop_executor()
            if self._read_bytes:
                log.info(
                    "Lazy tensors read %s, and checksums covered %s. %s read a tensor whole.",
                    size(self._read_bytes),
                    size(self._checked_bytes),
                    counted(self.unknown_operations, "unknown operation"),
                )

    def _use(self, action: Callable[[Executor], None]) -> None:
        with self._own_lock():
            if self._executor is None:
                self._executor = Executor(self.specs(), self.options, self._progress, calculate)
            try:
                action(self._executor)
            except BaseException:
                self._drop_executor()  # it could not complete the checksums of a run cut short
                raise
            if self._is_closed:
                self._executor.rest()

    def _own_lock(self) -> threading.RLock:
        """A fork leaves behind the thread that may hold the lock, and the engine's buffers."""
        if self._pid != os.getpid():
            self._lock, self._executor, self._progress = threading.RLock(), None, Progress()
            self._pid = os.getpid()
        return self._lock

    def _drop_executor(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            self._checked_bytes += executor.engine.checked_bytes
            executor.close()
