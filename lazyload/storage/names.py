"""Which file names from a checkpoint or a listing may be used."""

from __future__ import annotations

MAX_FILE_NAME_BYTES = 255  # what Linux's file systems take
WORK_FOLDER = ".lazyload-unfinished"  # where files are written before they go in place


def is_safe_name(name: object, *, nested: bool = False, listed: bool = False) -> bool:
    """Whether it names something inside its folder, and can be printed and created on a disk.

    A `nested` name may lead through subfolders. A `listed` one is only looked up in the storage
    that listed it, so it may be long or unprintable.
    """
    if type(name) is not str or name.startswith("/") or "\0" in name:
        return False
    parts = name.split("/")
    if ".." in parts or set(parts) <= {"", "."} or (len(parts) > 1 and not nested):
        return False
    return listed or all(p.isprintable() and len(p.encode()) <= MAX_FILE_NAME_BYTES for p in parts)
