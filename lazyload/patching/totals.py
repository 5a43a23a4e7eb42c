"""How much a job streamed and how much it did not, in memory that its processes share.

A child may end without running any exit handler, so each adds to the totals as it goes.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress

NAME = "lazyload-totals"
ROWS = 4096  # a process writes to the row of its pid, and so needs no lock
COLUMNS = 4  # bytes and loads that were streamed, then bytes and loads that were not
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


def add(nbytes: int, is_streamed: bool) -> None:
    if _table is not None:
        at = os.getpid() % ROWS * COLUMNS + (0 if is_streamed else 2)
        _table[at] += nbytes
        _table[at + 1] += 1


def summary() -> str:
    from lazyload.core.text import counted, size

    assert _table is not None
    streamed, streams, plain, plains = (sum(_table[n::COLUMNS]) for n in range(COLUMNS))
    return (
        f"streamed {size(streamed)} in {counted(streams, 'load')}; "
        f"not streamed: {size(plain)} in {counted(plains, 'load')}"
    )


def _map(fd: int) -> None:
    global _table
    _table = memoryview(mmap.mmap(fd, TABLE_BYTES)).cast("Q")
