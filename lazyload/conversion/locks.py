"""Two ways for processes to exclude each other through a file. Both poll, so Ctrl-C is heard."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator

STALE_SECONDS, POLL_SECONDS = 10.0, 0.01


def take_lock(file: BinaryIO, wait: bool) -> bool:
    """It lasts until the file is closed. An OSError means that the file system has no locks."""
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if not wait:
            return False
        time.sleep(POLL_SECONDS)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def marker_file(path: Path) -> Iterator[None]:
    """Stands in for a lock. Its owner keeps touching it, and seems dead once that stops."""
    released = threading.Event()

    def keep_fresh() -> None:
        while not released.wait(STALE_SECONDS / 10):
            with suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=keep_fresh, name="lazyload-marker", daemon=True)
    _create(path)
    try:
        thread.start()
        yield
    finally:
        released.set()
        if thread.is_alive():
            thread.join()
        path.unlink(missing_ok=True)


def _create(path: Path) -> None:
    """Hosts' clocks differ, so only a change of the file's time counts, and not its age."""
    seen, changed = None, time.monotonic()
    while True:
        with suppress(FileExistsError):
            return path.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            with path.open("rb") as file:  # NFS asks its server for the time only at an open
                latest = os.fstat(file.fileno()).st_mtime_ns
            if latest != seen:
                seen, changed = latest, time.monotonic()
            elif time.monotonic() - changed > STALE_SECONDS:
                path.unlink()
                continue
        time.sleep(POLL_SECONDS)
