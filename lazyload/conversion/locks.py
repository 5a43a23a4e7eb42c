"""Two ways for processes to exclude each other through a file. Both poll, so Ctrl-C is heard."""

from __future__ import annotations

import fcntl
import itertools
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator

from lazyload.core.waiting import only_waiting

STALE_SECONDS, POLL_SECONDS = 10.0, 0.01


@only_waiting()
def take_lock(file: BinaryIO, wait: bool) -> bool:
    """It lasts until the file is closed. An OSError means that the file system has no locks."""
    while refusal := _try_lock(file, fcntl.LOCK_EX):
        if not wait:
            return False
        if isinstance(refusal, PermissionError):  # only waiting tells a held lock from no locks
            fcntl.flock(file, fcntl.LOCK_EX)
            break
        time.sleep(POLL_SECONDS)
    return True


def is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _try_lock(file, fcntl.LOCK_SH) is not None
    return False


def _try_lock(file: BinaryIO, kind: int) -> OSError | None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as refusal:  # some mounts give the second
        return refusal
    return None


@contextmanager
def marker_file(path: Path) -> Iterator[None]:
    """Stands in for a lock. Its owner keeps changing it, and seems dead once that stops."""
    released, owner, beats = threading.Event(), uuid.uuid4().hex.encode(), itertools.count()

    def is_ours(contents: bytes) -> bool:
        return contents[: len(owner)] in (owner, b"")  # on a full disk it stays empty

    def sign() -> None:
        with suppress(OSError), path.open("r+b") as file:
            if is_ours(file.read()):
                file.seek(0)
                file.write(b"%s %d" % (owner, next(beats)))

    def keep_signing() -> None:
        while not released.wait(STALE_SECONDS / 10):
            sign()

    thread = threading.Thread(target=keep_signing, name="lazyload-marker", daemon=True)
    _create(path)
    try:
        sign()
        thread.start()
        yield
    finally:
        released.set()
        if thread.is_alive():
            thread.join()
        with suppress(FileNotFoundError):
            if is_ours(path.read_bytes()):
                path.unlink()


@only_waiting()
def _create(path: Path) -> None:
    seen, changed = None, time.monotonic()
    while True:
        with suppress(FileExistsError):
            return path.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            latest = path.read_bytes()
            if latest != seen:
                seen, changed = latest, time.monotonic()
            elif time.monotonic() - changed > STALE_SECONDS:
                path.unlink()
                continue
        time.sleep(POLL_SECONDS)
