"""Keeps a program from writing into a file that tensors still refer to.

The path is given a new file. The tensors keep the old one, which they hold open.
"""

from __future__ import annotations

import fcntl
import importlib
import os
import shutil
import stat
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any, ContextManager, Iterator

from lazyload.core.limits import MIN_STREAMED_BYTES
from lazyload.core.patches import patch_of
from lazyload.errors import CheckpointError, UsageError

OWN_FILES = "/proc/self/fd"

# Modification times, by device and inode. A file stays here after its tensors are gone, since the
# job's other ranks may still refer to it.
_protected: dict[tuple[int, int], int] = {}
_guards = ExitStack()  # never left, as tensors outlive any block


def protect(status: os.stat_result) -> None:
    _guard_for_good()
    _protected[status.st_dev, status.st_ino] = status.st_mtime_ns


@contextmanager
def guarding_torch() -> Iterator[None]:
    """torch.save opens its file by one of these, depending on the format and torch's version."""
    from lazyload.runtime.torch_private import place_of

    zip_writer, opener = (patch_of(*place_of(name)) for name in ("open_zip_writer", "open_file"))
    with zip_writer.applied_everywhere(_open_aside), opener.applied_everywhere(_open_file):
        yield


def guarding_safetensors() -> ContextManager[None]:
    module = importlib.import_module("safetensors.torch")
    if not hasattr(module, "serialize_file"):
        raise UsageError(
            "This safetensors saves in a way that lazyload does not know. Upgrade lazyload."
        )
    return patch_of(module, "serialize_file").applied_everywhere(_serialize_file)


def open_modes(status: os.stat_result) -> set[int]:
    """The access modes in which this process has a file open."""
    modes = set()
    for fd in map(int, os.listdir(OWN_FILES)):
        with suppress(OSError):  # such as the listing's own, which is closed by now
            if os.path.samestat(os.fstat(fd), status):
                modes.add(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
    return modes


@lru_cache(None)
def _guard_for_good() -> None:
    sys.addaudithook(_audit)
    _guards.enter_context(guarding_torch())
    _guards.enter_context(guarding_safetensors())


def _open_file(opener: Any, file: Any, mode: str) -> Any:
    return _open_aside(opener, file, mode) if "w" in mode else opener(file, mode)


@contextmanager
def _open_aside(opener: Any, file: Any, *args: Any) -> Iterator[Any]:
    with _written_aside(file) as target, opener(target, *args) as writer:
        yield writer


def _serialize_file(serialize: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    with _written_aside(filename) as target:
        return serialize(tensors, target, *args, **kwargs)


@contextmanager
def _written_aside(file: Any) -> Iterator[Any]:
    """Where to write. A save of lazy tensors reads them, and so can fail in new ways."""
    status = _writable_file(file)
    if status and _is_protected(status):
        with _replacing(file, status) as target:
            yield target
        return
    is_large = status and status.st_size >= MIN_STREAMED_BYTES
    if status and is_large and status.st_nlink == 1 and not open_modes(status):
        with suppress(CheckpointError), _replacing(file, status) as target:
            open(target, "x").close()  # another process of the job may refer to the old file
    yield file


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this before it opens a file, be it for `open`, pathlib, shutil or numpy."""
    if event == "open":
        file, mode, flags = arguments
        if flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_EXCL:
            # os.open may take a relative path in another folder, so the contents must stay.
            is_certain = mode is not None or isinstance(file, int) or os.path.isabs(file)
            _detach(file, keeps_contents=not (flags & os.O_TRUNC and is_certain))
    elif event == "os.truncate":
        _detach(arguments[0], keeps_contents=arguments[1] != 0)


def _detach(file: Any, keeps_contents: bool) -> None:
    status = _writable_file(file)
    if status and _is_protected(status):
        with _replacing(file, status) as target:
            if keeps_contents:
                shutil.copyfile(file, target)
            else:
                open(target, "x").close()


@contextmanager
def _replacing(file: Any, status: os.stat_result) -> Iterator[str]:
    """A path beside the file, with the same last name, since torch stores that in the archive."""
    path = os.path.realpath(os.fsdecode(file))
    with _explained(path):
        folder = tempfile.mkdtemp(prefix=".lazyload-", dir=os.path.dirname(path))
    try:
        target = os.path.join(folder, os.path.basename(os.fsdecode(file)))
        yield target
        with suppress(OSError):  # only root can give a file away
            os.chown(target, status.st_uid, status.st_gid)
        with suppress(OSError):  # some mounts have no modes
            os.chmod(target, stat.S_IMODE(status.st_mode))
        with _explained(path):
            os.replace(target, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} can't be overwritten while loaded tensors may refer to it, and can't be "
            f"replaced by a new file ({error.strerror}). It is unchanged. Save under another name."
        ) from None


def _writable_file(file: Any) -> os.stat_result | None:
    """None where the writer will find no file, or will fail by itself."""
    if isinstance(file, (str, bytes, os.PathLike)):
        with suppress(OSError, ValueError):
            status = os.stat(file)
            if stat.S_ISREG(status.st_mode) and os.access(file, os.W_OK):
                return status
    return None


def _is_protected(status: os.stat_result) -> bool:
    """With another time, it is a new file on a reused inode, unless we still hold it open."""
    mtime_ns = _protected.get((status.st_dev, status.st_ino))
    if mtime_ns is None:
        return False
    return mtime_ns == status.st_mtime_ns or open_modes(status) == {os.O_RDONLY}
