"""The folder in which files are written before they go in place. One job at a time has it.

Each process locks a claim file of its own there, and the kernel drops the lock if it is killed.
Processes join, commit and leave under one mutex. The first clears an earlier run's remains, and the
last removes the folder. Without locks, no claim is seen, so each process is first and last.
"""

from __future__ import annotations

import os
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator

from lazyload.conversion.locks import is_locked, marker_file, take_lock
from lazyload.conversion.switch import finish_switch
from lazyload.errors import CheckpointError

MUTEX, CLAIM, LOCK, PARTIAL, FINISHED = "mutex", ".claim", ".lock", ".part", ".done"
BUSY, DISPLACED = "busy", ".old"
ABANDONED_SECONDS = 0.3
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
                with suppress(OSError):
                    if self._leave(claim, has_succeeded, keep_finished):
                        for folder in [self.path] if has_succeeded else [self.path, *made]:
                            folder.rmdir()

    def new_path(self, suffix: str, prefix: str = "") -> Path:
        return self.path / f"{prefix}{uuid.uuid4().hex}{suffix}"

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[BinaryIO | None]:
        """Yields the locked file, or None if another process has it and `wait` is false."""
        with (self.path / name).open("ab") as file:
            try:
                is_held = not self.has_locks or take_lock(file, wait)
            except OSError:
                is_held, self.has_locks = True, False
            yield file if is_held else None

    @contextmanager
    def mutex(self) -> Iterator[None]:
        with self._enter():
            finish_switch(self.path)  # the last owner may have been killed
            yield

    def _enter(self) -> ExitStack:
        """Makes the folder and takes its mutex, again if a process that left removed them."""
        for _ in range(MAX_ATTEMPTS):
            with suppress(FileNotFoundError), ExitStack() as held:
                with suppress(FileExistsError):
                    self.path.mkdir(parents=True)
                file = held.enter_context(self.lock(MUTEX)) if self.has_locks else None
                if not self.has_locks:
                    held.enter_context(marker_file(self.path / BUSY))
                elif not (file and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))):
                    continue
                return held.pop_all()
        raise FileNotFoundError(f"{self.path} can't be made")

    def _leave(self, claim: Path, has_succeeded: bool, keep_finished: bool) -> bool:
        """Whether the folder may go. After an error there may be something to resume or rescue."""
        with self._enter():
            claim.unlink(missing_ok=True)
            if self._claims():
                return False
            finish_switch(self.path)
            files = self._files()
            is_needed = keep_finished or any(path.suffix == DISPLACED for path in files)
            is_kept = is_needed and not has_succeeded
            _remove(path for path in files if not is_kept or path.suffix == LOCK)
            if is_kept and self.was_interrupted:
                return False
            (self.path / MUTEX).unlink(missing_ok=True)
            return True

    def _is_abandoned(self) -> bool:
        """A folder in use is empty only for a moment, as a run starts and ends."""
        for seconds in (0, ABANDONED_SECONDS):
            time.sleep(seconds)
            if self._files() or not self.path.exists():
                return False
        return True

    def _claims(self) -> list[Path]:
        """Those of processes that still run."""
        return [path for path in self._files() if path.suffix == CLAIM and is_locked(path)]

    def _files(self) -> list[Path]:
        held = (MUTEX,) if self.has_locks else (MUTEX, BUSY)
        try:
            return [path for path in self.path.iterdir() if path.name not in held]
        except OSError:
            return []


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
