"""Files on a disk or a mounted file system. The engine reads their tensor data by itself."""

from __future__ import annotations

import os
import stat
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Iterable, Iterator, Sequence

from lazyload.core.collector import with_collector
from lazyload.core.extension import native
from lazyload.core.limits import KIB
from lazyload.core.manifest import Extent, Source
from lazyload.errors import CheckpointError, inaccessible
from lazyload.storage.base import OpenFile, Storage, join_ranges
from lazyload.storage.names import WORK_FOLDER

MAX_GAP_BYTES = 16 * KIB
END_BYTES = 128 * KIB


class LocalStorage(Storage):
    def list(self, path: str) -> Iterable[str]:
        with _reading(path), os.scandir(path) as entries:
            return [e.name for e in entries if not (e.is_symlink() and _is_placeholder(e.path))]

    def stat(self, path: str) -> Source:
        with _reading(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(
                f"{path} is not a regular file. Save the checkpoint to disk first."
            )
        nbytes = status.st_size
        return Source(path, nbytes, (Extent(path, 0, nbytes, nbytes, status.st_mtime_ns),))

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def exists(self, path: str) -> bool:
        return os.path.lexists(path) and not _is_placeholder(path)

    def is_on_network(self, path: str) -> bool:
        return native.is_on_network(os.fsencode(path))

    def open(self, path: str) -> OpenFile:
        return _LocalFile(path)

    def version(self, path: str) -> object:
        with _reading(path):
            status = os.stat(path)
        return status.st_ino, status.st_ctime_ns  # no program can set a file's ctime

    def absolute(self, path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def resolve(self, path: str) -> PurePath:
        """Where a path leads, with every link followed."""
        return PurePath(os.path.realpath(path))

    def is_readable(self, path: str) -> bool:
        return os.access(path, os.R_OK)


LOCAL = LocalStorage()


class _LocalFile(OpenFile):
    def __init__(self, path: str) -> None:
        with _reading(path):
            self._path, self._fd = path, os.open(path, os.O_RDONLY)
        self._advise(0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would fill the page cache
        if native.is_on_network(os.fsencode(path)):  # an index is at one end, or at both
            self._advise(0, END_BYTES, os.POSIX_FADV_WILLNEED)
            tail = max(os.fstat(self._fd).st_size - END_BYTES, 0)
            self._advise(tail, END_BYTES, os.POSIX_FADV_WILLNEED)

    def read(self, offset: int, nbytes: int) -> bytes:
        with _reading(self._path):
            return os.pread(self._fd, nbytes, offset)

    def expect(self, offsets: Sequence[int], nbytes: int) -> None:
        for begin, end in join_ranges(offsets, nbytes, MAX_GAP_BYTES, END_BYTES):
            self._advise(begin, end - begin, os.POSIX_FADV_WILLNEED)

    def read_each(self, offsets: Sequence[int], nbytes: int) -> list[bytes]:
        self.expect(offsets, nbytes)
        return self._pread_each(offsets, nbytes)

    @with_collector
    def _pread_each(self, offsets: Sequence[int], nbytes: int) -> list[bytes]:
        fd = self._fd
        with _reading(self._path):
            return [os.pread(fd, nbytes, offset) for offset in offsets]

    def close(self) -> None:
        os.close(self._fd)

    def _advise(self, offset: int, nbytes: int, advice: int) -> None:
        with suppress(OSError):
            os.posix_fadvise(self._fd, offset, nbytes, advice)


def _is_placeholder(path: str) -> bool:
    """While a folder is replaced, a name that only its other version has leads nowhere."""
    with suppress(OSError):
        return f"{WORK_FOLDER}/" in os.readlink(path) and not os.path.exists(path)
    return False


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise inaccessible(path, error) from None
