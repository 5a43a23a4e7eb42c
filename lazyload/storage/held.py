"""A file that tensors refer to is held open, so it can be renamed, replaced or deleted."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from typing import Callable

from lazyload.core.manifest import Source
from lazyload.storage import storage_for
from lazyload.storage.local import LOCAL


class HeldPath(str):
    """Leads to one open file. The file closes when no extent has this path any more."""

    fd: int

    def __new__(cls, path: str) -> HeldPath:
        fd = os.open(path, os.O_RDONLY)
        self = super().__new__(cls, f"/proc/self/fd/{fd}")
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        return self


def unheld_paths(source: Source) -> list[str]:
    """Of its local files."""
    paths = [extent.path for extent in source.extents if not isinstance(extent.path, HeldPath)]
    return [path for path in paths if storage_for(path) is LOCAL]


def hold_in_place(source: Source, hold: Callable[[str], HeldPath] = HeldPath) -> None:
    """For a source that tensors refer to already. A read fails if the file has changed since."""
    held = {path: hold(path) for path in unheld_paths(source)}
    extents = [replace(each, path=held.get(each.path, each.path)) for each in source.extents]
    object.__setattr__(source, "extents", tuple(extents))
