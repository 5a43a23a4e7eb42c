"""A file that tensors refer to is held open, so it can be renamed, replaced or deleted."""

from __future__ import annotations

import os
import resource
import weakref
from dataclasses import replace

from lazyload.core.manifest import Extent, Source
from lazyload.patching import overwrites
from lazyload.patching.storages import NotStreamable
from lazyload.storage import storage_for
from lazyload.storage.local import LOCAL


class HeldPath(str):
    """Leads to one open file. The file closes when no extent has this path any more."""

    def __new__(cls, path: str) -> HeldPath:
        fd = os.open(path, os.O_RDONLY)
        self = super().__new__(cls, f"{overwrites.OWN_FILES}/{fd}")
        weakref.finalize(self, os.close, fd).atexit = False
        if fd > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            raise NotStreamable("over half of the open files that `ulimit -n` allows are in use")
        status = os.fstat(fd)
        if overwrites.open_modes(status) - {os.O_RDONLY}:
            raise NotStreamable("this process has it open for writing")
        overwrites.protect(status)
        return self


def hold(path: str, name: str) -> Source:
    """`name` is for messages."""
    held = HeldPath(path)
    status = os.stat(held)
    nbytes = status.st_size
    return Source(name, nbytes, (Extent(held, 0, nbytes, nbytes, status.st_mtime_ns),))


def hold_in_place(source: Source) -> None:
    """For a source that tensors refer to already. A read fails if the file has changed since."""
    extents = [
        replace(extent, path=HeldPath(extent.path))
        if storage_for(extent.path) is LOCAL and not isinstance(extent.path, HeldPath)
        else extent
        for extent in source.extents
    ]
    object.__setattr__(source, "extents", tuple(extents))
