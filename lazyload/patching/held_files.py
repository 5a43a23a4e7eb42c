"""The held files of `load` and `patch`, which are also kept from being written over."""

from __future__ import annotations

import os
import resource

from lazyload.core.manifest import Extent, Source
from lazyload.patching import overwrites
from lazyload.patching.storages import NotStreamable
from lazyload.storage import held


def hold(path: str, name: str) -> Source:
    """`name` is for messages."""
    own = _protected(path)
    status = os.stat(own)
    nbytes = status.st_size
    return Source(name, nbytes, (Extent(own, 0, nbytes, nbytes, status.st_mtime_ns),))


def hold_in_place(source: Source) -> None:
    held.hold_in_place(source, _protected)


def _protected(path: str) -> held.HeldPath:
    own = held.HeldPath(path)
    if own.fd > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
        raise NotStreamable("over half of the open files that `ulimit -n` allows are in use")
    status = os.fstat(own.fd)
    if overwrites.open_modes(status) - {os.O_RDONLY}:
        raise NotStreamable("this process has it open for writing")
    overwrites.protect(status)
    return own
