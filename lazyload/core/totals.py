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
    fd = os.memfd_create(NAME)
    os.ftruncate(fd, TABLE_BYTES)
    address = f"/proc/{os.getpid()}/fd/{fd}"
    _map(fd)
    return address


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
