"""Replaces several files of a folder at one instant, and leaves its other files alone.

The work folder gets hard links to the files in `old/` and `new/`, and a link `current` that leads
to `old`. Each name in the folder then becomes a link through `current`, which changes nothing that
a reader sees. One rename turns `current` to `new`, and the links give way to the files again.

Links are made in a folder that belongs to one switch, and that whoever finishes the switch removes
first. So a process that only seemed dead can put no more links when it wakes. Its other steps have
no such guard: docs/convert.md states the limit.

Exchanging two folders would be simpler, but can't be done on NFS, to a mount point, or under a
program that works in the folder.
"""

from __future__ import annotations

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Collection, Mapping

OLD, NEW, CURRENT, LINKS = "old", "new", "current", "links-"


def switch(work: Path, incoming: Mapping[str, Path], outgoing: Collection[str]) -> bool:
    """Names are relative to the folder that holds `work`. False if its file system has no links."""
    folder, names = work.parent, dict.fromkeys([*incoming, *outgoing])
    links = work / f"{LINKS}{uuid.uuid4().hex}"
    links.mkdir()
    try:
        try:
            _prepare(work, incoming, names)
            _put_link(links, work / CURRENT, OLD)
        except OSError:
            if links.exists():
                return False
            raise
        _sync_folder(work)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _put_link(links, folder / name, _way_through_current(work, name))
        sync_parents(folder, names)
        _put_link(links, work / CURRENT, NEW)
        _sync_folder(work)
    finally:
        if links.exists():
            finish_switch(work)
    for path in incoming.values():
        path.unlink()
    return True


def finish_switch(work: Path) -> None:
    """Puts files where there are links, of the side that readers see. Also after a kill."""
    folder, current = work.parent, work / CURRENT
    for links in work.glob(f"{LINKS}*"):
        shutil.rmtree(links, ignore_errors=True)
    if current.is_symlink():
        sides = [work / OLD, work / NEW]
        names = {str(path.relative_to(side)) for side in sides for path in _files_under(side)}
        for name in names:
            path = folder / name
            if path.is_symlink() and os.readlink(path) == _way_through_current(work, name):
                os.replace(current / name, path) if (current / name).exists() else path.unlink()
        sync_parents(folder, names)
        for inner in sorted({each for name in names for each in Path(name).parents}, reverse=True):
            with suppress(OSError):  # unless it is empty now
                (folder / inner).rmdir()
        current.unlink()
    for side in (OLD, NEW):
        shutil.rmtree(work / side, ignore_errors=True)


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # not every file system syncs folders
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _prepare(work: Path, incoming: Mapping[str, Path], names: Collection[str]) -> None:
    present = {name: work.parent / name for name in names if os.path.lexists(work.parent / name)}
    for side, files in ((work / OLD, present), (work / NEW, incoming)):
        side.mkdir()
        for name, path in files.items():
            (side / name).parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():  # a relative one would lead elsewhere from there
                (side / name).symlink_to(path.parent.resolve() / os.readlink(path))
            else:
                os.link(path, side / name)
        sync_parents(side, files)


def _way_through_current(work: Path, name: str) -> str:
    return os.path.relpath(work.resolve() / CURRENT / name, (work.parent / name).parent.resolve())


def _put_link(links: Path, path: Path, target: str) -> None:
    (links / "next").symlink_to(target)
    os.replace(links / "next", path)


def _files_under(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def sync_parents(folder: Path, names: Collection[str]) -> None:
    for parent in {folder, *((folder / name).parent for name in names)}:
        _sync_folder(parent)
