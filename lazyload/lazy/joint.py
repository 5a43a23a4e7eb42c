"""The readers whose tensors no block ever ends, such as those that are made of several files'."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable

from lazyload.engine.progress import Progress
from lazyload.lazy.reader import Reader
from lazyload.planning.specs import TensorSpec

if TYPE_CHECKING:
    from lazyload.engine.executor import Executor

MAX_WARM_READERS = 2  # each has a ring of buffers, and a program may keep any number of files

_warm: list[weakref.ref[OpenEndedReader]] = []  # the last one read last
_joints: weakref.WeakValueDictionary[frozenset[Reader], Reader] = weakref.WeakValueDictionary()


class OpenEndedReader(Reader):
    """Only those that were read last keep their engines."""

    def _use(self, action: Callable[[Executor], Any]) -> None:
        own = weakref.ref(self)
        if own not in _warm[-1:]:
            others = [ref for ref in _warm if ref is not own]
            cooling = max(len(others) + 1 - MAX_WARM_READERS, 0)
            _warm[:] = [*others[cooling:], own]
            for ref in others[:cooling]:
                reader = ref()
                if reader:
                    reader._cool()
        super()._use(action)

    def _cool(self) -> None:
        if self._pid == os.getpid() and self._lock.acquire(blocking=False):
            try:
                self.reopen()
            finally:
                self._lock.release()


class _JointReader(OpenEndedReader):
    """One engine for the tensors of all its parts. It checks them if any part would."""

    def __init__(self, first: Reader, second: Reader) -> None:
        options = replace(first.options, verify=first.options.verify or second.options.verify)
        super().__init__({}, options, Progress(), first.is_strict or second.is_strict)
        self._parts = first.parts | second.parts
        self.keeps_rereads = first.keeps_rereads or second.keeps_rereads
        self.separates_slices = first.separates_slices and second.separates_slices
        self._is_closed = first._is_closed or second._is_closed

    @property
    def parts(self) -> frozenset[Reader]:
        return self._parts

    def specs(self) -> list[TensorSpec]:
        return [spec for part in self._parts for spec in part.specs()]


def joint_reader(first: Reader, second: Reader) -> Reader:
    if first is second:
        return first
    parts = first.parts | second.parts
    return _joints.get(parts) or _joints.setdefault(parts, _JointReader(first, second))


def readers_of(reader: Reader) -> list[Reader]:
    """Itself, and the joint ones that it is a part of."""
    return [reader, *(joint for parts, joint in list(_joints.items()) if reader in parts)]


def finish_checksums() -> None:
    """Of the records that were lately read nearly whole."""
    for reader in [ref() for ref in _warm]:
        if reader:
            reader.finish()
            reader._bytes_by_record.clear()
