"""How much a job streamed and how much it did not, in memory that its processes share.

A child may end without running any exit handler, so each adds to the totals as it goes.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress

from lazyload.core.text import size

NAME = "lazyload-totals"
ROWS = 4096  # a process writes to the row of its pid, and so needs no lock
COLUMNS = 2  # the bytes that were streamed, and those that were not
TABLE_BYTES = ROWS * COLUMNS * 8

_table: memoryview | None = None  # only under `lazyload run`


def create() -> str:
    """Gives the address by which other processes join."""
    global _table
    _table = memoryview(mmap.mmap(-1, TABLE_BYTES)).cast("Q")  # forked children share even this
    # conda's Pythons have no memfd_create, and tempfile would remember TMPDIR as it is now.
    path = os.path.join(os.environ.get("TMPDIR", "/tmp"), f"{NAME}-{os.urandom(8).hex()}")
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        os.posix_fallocate(fd, 0, TABLE_BYTES)  # or a full disk would mean SIGBUS later
        _map(fd)
    except OSError:
        return "-"
    return f"/proc/{os.getpid()}/fd/{fd}"


def join(address: str) -> None:
    with suppress(OSError):  # the first process may have ended
        if NAME in os.readlink(address):
            with open(address, "r+b") as file:
                _map(file.fileno())


def add(streamed_bytes: int = 0, other_bytes: int = 0) -> None:
    if _table is not None:
        at = os.getpid() % ROWS * COLUMNS
        _table[at] += streamed_bytes
        _table[at + 1] += other_bytes


def summary() -> str:
    assert _table is not None
    streamed_bytes, other_bytes = (sum(_table[column::COLUMNS]) for column in range(COLUMNS))
    return f"{size(streamed_bytes)} streamed, {size(other_bytes)} not streamed"


def _map(fd: int) -> None:
    global _table
    _table = memoryview(mmap.mmap(fd, TABLE_BYTES)).cast("Q")
