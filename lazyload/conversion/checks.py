"""What a conversion checks of its source and its destination together."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from lazyload.conversion.plan import Conversion
from lazyload.core.text import listing
from lazyload.errors import CheckpointError, UsageError
from lazyload.layouts import open_layout
from lazyload.layouts.base import Query

MAX_LINKS = 40  # the kernel's limit


def check_source_is_safe(conversion: Conversion) -> None:
    destination = conversion.destination
    replaced = [destination.path, *destination.earlier_files()]
    replaced += (destination.folder / name for name in destination.names)
    sources = {_inode(Path(path)) for path in conversion.source_paths} - {None}
    if not sources.isdisjoint(map(_inode, replaced)):
        raise UsageError(
            f"{destination.path} is, or holds, the source, which is never written. Choose another "
            "destination."
        )
    entries = set(map(_entry, replaced[1:]))
    for path in sorted(conversion.side_paths):
        if not entries.isdisjoint(_link_targets(path)):
            raise UsageError(
                f"{path} is a link to a file in {destination.path}, so the conversion would change "
                "its source. Replace the link with a copy, or choose another destination."
            )


def check_not_hidden(conversion: Conversion) -> None:
    """`force` leaves other families' files alone, and a load may take those first."""
    for name in conversion.destination.stems:
        folder = conversion.destination.folder / name
        with suppress(CheckpointError):
            if open_layout(str(folder), Query()).conversion == conversion.fingerprint.conversion:
                continue
        raise CheckpointError(
            f"{folder} has the new files, but also an earlier checkpoint, which --force does not "
            "remove and a load would take first. Move that away. The folder holds "
            f"{listing(sorted(os.listdir(folder)))}."
        )


def _link_targets(path: str) -> Iterator[str]:
    """Every step counts, since a link in the middle may be what is replaced."""
    for _ in range(MAX_LINKS):
        if not os.path.islink(path):
            return
        path = _entry(Path(path).parent / os.readlink(path))
        yield path


def _entry(path: Path) -> str:
    """One spelling for a name in a folder, which may itself be a link."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def _inode(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
