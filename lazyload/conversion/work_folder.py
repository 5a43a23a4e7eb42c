"""The folder in which files are written before they go in place. One job at a time has it.

Each process locks a claim file of its own there, and the kernel drops the lock if it is killed.
Processes join and leave under a mutex: the first clears an earlier run's remains, and the last
removes the folder. On a file system without locks, no claim is seen, so each is first and last.
"""

from __future__ import annotations

import fcntl
import os
import time
import uuid
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator

from lazyload.conversion.switch import finish_switch
from lazyload.errors import CheckpointError

MUTEX, CLAIM, LOCK, PARTIAL, FINISHED = "mutex", ".claim", ".lock", ".part", ".done"
BUSY, DISPLACED = "busy", ".old"
ABANDONED_SECONDS, STALE_SECONDS, POLL_SECONDS = 0.3, 10, 0.01
MAX_ATTEMPTS = 200


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.was_interrupted = False  # an earlier run left the folder behind
        self.has_locks = True

    @contextmanager
    def claim(self, destination: Path, job: str | None, keep_finished: bool) -> Iterator[None]:
        """The processes of one `job` share the folder. Any other process gets an error."""
        made = [folder for folder in self.path.parents if not folder.exists()]
        prefix, is_abandoned = f"{job or uuid.uuid4().hex}.", self._is_abandoned()
        claim, has_succeeded = self.new_path(CLAIM, prefix), False
        with ExitStack() as held:
            with self._enter():
                others = self._claims()
                if not all(other.name.startswith(prefix) for other in others):
                    raise CheckpointError(
                        f"{destination} is being written by another conversion or save, so this "
                        "one has changed nothing. Wait for that one to end, or choose another "
                        "destination. Of ranks with the same state, let one save it, or pass group."
                    )
                if not others and (self.has_locks or job is None):
                    self.was_interrupted = is_abandoned or bool(self._files())
                    finish_switch(self.path)
                    _remove(p for p in self._files() if not keep_finished or p.suffix != FINISHED)
                if self.has_locks:
                    held.enter_context(self.lock(claim.name))
            try:
                yield
                has_succeeded = True
            finally:
                with suppress(OSError), self.lock(MUTEX):
                    claim.unlink(missing_ok=True)
                    if not self._claims():
                        self._leave(has_succeeded, keep_finished, made)

    def new_path(self, suffix: str, prefix: str = "") -> Path:
        return self.path / f"{prefix}{uuid.uuid4().hex}{suffix}"

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[BinaryIO | None]:
        """Yields the locked file, or None if another process has it and `wait` is false."""
        with (self.path / name).open("ab") as file:
            is_held = True
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                is_held = False
            except OSError:
                self.has_locks = False
            yield file if is_held else None

    @contextmanager
    def mutex(self) -> Iterator[None]:
        with self.lock(MUTEX) if self.has_locks else self._marked_busy():
            finish_switch(self.path)  # the last owner may have been killed
            yield

    @contextmanager
    def _marked_busy(self) -> Iterator[None]:
        """Without locks a file stands in for the mutex. It is ignored once its owner seems dead."""
        marker = self.path / BUSY
        for _ in range(round(STALE_SECONDS / POLL_SECONDS)):
            with suppress(FileExistsError, FileNotFoundError):
                self.path.mkdir(parents=True, exist_ok=True)  # a process that left has removed it
                marker.touch(exist_ok=False)
                break
            time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    def _enter(self) -> ExitStack:
        """Makes the folder and takes its mutex, again if a process that left removed them."""
        for _ in range(MAX_ATTEMPTS):
            with suppress(FileNotFoundError), ExitStack() as held:
                with suppress(FileExistsError):
                    self.path.mkdir(parents=True)
                file = held.enter_context(self.lock(MUTEX))
                if file and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
                    return held.pop_all()
        raise FileNotFoundError(f"{self.path} can't be made")

    def _leave(self, has_succeeded: bool, keep_finished: bool, made: list[Path]) -> None:
        """After an error the folder stays, if there may be something to resume or to rescue."""
        with nullcontext() if self.has_locks else self._marked_busy():  # another may be committing
            finish_switch(self.path)
            files = [path for path in self._files() if self.has_locks or path.name != BUSY]
            is_needed = keep_finished or any(path.suffix == DISPLACED for path in files)
            is_kept = is_needed and not has_succeeded
            _remove(path for path in files if not is_kept or path.suffix == LOCK)
        if not (is_kept and self.was_interrupted):
            (self.path / MUTEX).unlink(missing_ok=True)
            for folder in [self.path] if has_succeeded else [self.path, *made]:
                folder.rmdir()

    def _is_abandoned(self) -> bool:
        """A folder in use is empty only for a moment, as a run starts and ends."""
        for seconds in (0, ABANDONED_SECONDS):
            time.sleep(seconds)
            if self._files() or not self.path.exists():
                return False
        return True

    def _claims(self) -> list[Path]:
        """Those of processes that still run."""
        return [path for path in self._files() if path.suffix == CLAIM and _is_locked(path)]

    def _files(self) -> list[Path]:
        try:
            return [path for path in self.path.iterdir() if path.name != MUTEX]
        except OSError:
            return []


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
