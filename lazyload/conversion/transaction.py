"""Puts new files in place so that a kill, a full disk or a second process loses nothing.

Inside `open_transaction`, write each weights file through `new_file`, and then `commit`. The files
wait in the work folder until all are whole, so the commit only renames.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator

from lazyload.conversion.destination import Destination, file_state
from lazyload.conversion.switch import switch, sync_parents
from lazyload.conversion.work_folder import DISPLACED, FINISHED, LOCK, PARTIAL, WorkFolder
from lazyload.core.limits import MIB
from lazyload.core.manifest import Source
from lazyload.core.text import listing, size
from lazyload.errors import CheckpointError
from lazyload.layouts.huggingface.files import WEIGHTS_FILE
from lazyload.storage.reader import Reader

COPY_BYTES = 1 * MIB

# Whether the file at a path has the contents that are wanted under a name.
IsReusable = Callable[[str, Path], bool]


@contextmanager
def open_transaction(
    destination: Destination,
    force: bool,
    is_reusable: IsReusable | None = None,
    job: str | None = None,
) -> Iterator[Transaction]:
    """`is_reusable` lets it take files from an interrupted run, or from the `job`'s processes."""
    destination.check()
    work = WorkFolder(destination.work_folder)
    with work.claim(destination.path, job, keep_finished=is_reusable is not None):
        is_resumed = work.was_interrupted or job is not None
        transaction = Transaction(destination, work, is_reusable, is_resumed)
        transaction.preflight(force)
        try:
            yield transaction
        except (OSError, CheckpointError):
            # Without locks, the first of a job's processes to finish clears the others' files away.
            if work.has_locks or job is None or not transaction.is_committed():
                raise


class Transaction:
    def __init__(
        self,
        destination: Destination,
        work: WorkFolder,
        is_reusable: IsReusable | None,
        is_resumed: bool,
    ) -> None:
        """Unless it `is_resumed`, files in place are written again: they may be damaged."""
        self.destination, self.work = destination, work
        self._is_reusable, self._is_resumed = is_reusable, is_resumed
        self._waiting = {n: work.path / f"{i}{FINISHED}" for i, n in enumerate(destination.weights)}
        self._written: set[object] = set()
        self._replaceable: set[object] = set()

    def preflight(self, force: bool) -> None:
        self.pending()  # before the mutex, since it may read the whole source
        with self.work.mutex():
            earlier, path = self._earlier_files(), self.destination.path
            in_the_way = self._in_the_way(earlier)
            if in_the_way and not force:
                holds = "" if self.destination.is_file else f", and holds {listing(in_the_way)}"
                raise CheckpointError(
                    f"{path} already exists{holds}. Pass --force (force=True) to replace the "
                    "checkpoint there, or choose another destination."
                )
            self._replaceable = set(map(file_state, earlier))
            self._check_space()

    def pending(self) -> list[str]:
        return [name for name in self._waiting if not self._is_finished(name)]

    @contextmanager
    def new_file(self, name: str) -> Iterator[Path]:
        """Where to write a weights file. The path is unique, so no two writers share one."""
        path = self.work.new_path(PARTIAL)
        try:
            yield path
            self._written.add(file_state(path))
            with self.work.mutex():
                os.replace(path, self._waiting[name])
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def scratch_file(self, nbytes: int) -> Iterator[Path]:
        """It takes space only where it is written, and never goes in place."""
        path = self.work.new_path(PARTIAL)
        try:
            with path.open("wb") as file:
                file.truncate(nbytes)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def write_once(self, name: str, write: Callable[[str], None], wait: bool) -> None:
        """Does nothing if the file is finished or, without `wait`, another process is at it."""
        with self.work.lock(self._waiting[name].stem + LOCK, wait) as is_held:
            if is_held and not self._is_finished(name):
                with self.new_file(name) as path:
                    write(str(path))

    def commit(self) -> None:
        destination, folder = self.destination, self.destination.folder
        with self.work.mutex():
            names = sorted(destination.side_files, key=_is_weights)  # an adapter after its config
            moves = {name: self._copy(destination.side_files[name]) for name in names}
            moves.update((n, path) for n, path in self._waiting.items() if self._is_waiting(n))
            moves.update((n, self._copy(content)) for n, content in destination.indexes.items())
            earlier = self._earlier_files()
            if self.pending() or not self._replaceable.issuperset(map(file_state, earlier)):
                raise CheckpointError(
                    f"{destination.path} was changed while it was being written, by another "
                    "program or by a process of this job whose source has other values. Give all "
                    "processes one source, and run the same command again."
                )
            if not earlier and all(_is_copy(path, folder / name) for name, path in moves.items()):
                return  # the job's other processes may be reading these files already
            for name, path in moves.items():
                with suppress(OSError):  # a private file stays so
                    shutil.copymode(folder / name, path)
            outgoing = [str(path.relative_to(folder)) for path in earlier]
            if destination.is_file:
                self._rename(moves, [])
            elif not switch(self.work.path, moves, outgoing):
                self._rename(moves, earlier)

    def is_committed(self) -> bool:
        paths = [self.destination.folder / name for name in self.destination.names]
        with self.work.mutex():  # a name may seem absent while its link gives way to the file
            return all(map(Path.exists, paths)) and all(map(self._is_placed, self._waiting))

    def _rename(self, moves: dict[str, Path], earlier: list[Path]) -> None:
        """Old weights go first and new ones come last, so none loads with the wrong config."""
        folder = self.destination.folder
        for path in moves.values():
            path.stat()  # nothing moves out unless all that is to come is still there
        for path in earlier:
            os.replace(path, self.work.new_path(DISPLACED))  # deleting is slow, so it comes later
            with suppress(OSError):  # unless it is empty now
                path.parent.rmdir()
        for name, path in moves.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, folder / name)
        sync_parents(folder, moves)

    def _is_finished(self, name: str) -> bool:
        return self._is_waiting(name) or self._is_placed(name)  # in the order that it moves

    def _is_placed(self, name: str) -> bool:
        return self._is_resumed and self._is_ours(name, self.destination.folder / name)

    def _is_waiting(self, name: str) -> bool:
        return self._is_ours(name, self._waiting[name])

    def _is_ours(self, name: str, path: Path) -> bool:
        state, is_reusable = file_state(path), self._is_reusable
        return bool(state and (state in self._written or (is_reusable and is_reusable(name, path))))

    def _earlier_files(self) -> list[Path]:
        placed = {self.destination.folder / name for name in self._waiting if self._is_placed(name)}
        return self.destination.earlier_files(keep=placed)

    def _in_the_way(self, earlier: list[Path]) -> list[str]:
        """Among them is the work folder, if it holds another conversion's finished files."""
        if self.destination.is_file:
            return [path.name for path in earlier]
        expected = {"lost+found"}
        ours = {path for name, path in self._waiting.items() if self._is_waiting(name)}
        if ours.issuperset(self.work.path.glob(f"*{FINISHED}")):
            expected.add(self.work.path.name)
        if not earlier and any(map(self._is_finished, self._waiting)):
            expected.update(name.partition("/")[0] for name in self.destination.names)
        return sorted(set(os.listdir(self.destination.path)) - expected)

    def _check_space(self) -> None:
        destination, status = self.destination, os.statvfs(self.destination.folder)
        free_bytes = status.f_bavail * status.f_frsize
        for path in self.work.path.glob(f"*{PARTIAL}"):  # the job's other processes have begun
            with suppress(FileNotFoundError):
                free_bytes += path.stat().st_blocks * 512
        needed = sum(destination.weights[name] for name in self.pending())
        for content in destination.side_files.values():
            needed += content.nbytes if isinstance(content, Source) else len(content)
        if status.f_blocks and needed > free_bytes:  # some network file systems report nothing
            raise CheckpointError(
                f"{destination.path} needs {size(needed)} of disk space, and {size(free_bytes)} is "
                "free. Free some, or choose another disk, and run it again."
            )

    def _copy(self, content: Source | bytes) -> Path:
        path = self.work.new_path(".copy")
        with path.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                with Reader(content) as reader:
                    shutil.copyfileobj(reader, file, COPY_BYTES)
            file.flush()
            os.fsync(file.fileno())
        return path


def _is_copy(path: Path, other: Path) -> bool:
    return os.access(other, os.R_OK) and filecmp.cmp(path, other, shallow=False)


def _is_weights(name: str) -> bool:
    return re.fullmatch(WEIGHTS_FILE, name) is not None
