"""What `patch` puts in the place of torch.load and safe_open: each streams, or steps aside."""

from __future__ import annotations

import io
import os
import stat
import sys
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from lazyload.core import totals
from lazyload.core.collector import collector_paused
from lazyload.core.limits import MIN_STREAMED_BYTES
from lazyload.core.patches import patch_of
from lazyload.core.text import log, printable, size
from lazyload.errors import CheckpointError

if TYPE_CHECKING:
    from lazyload.api.options import Options

TORCH_FRAMEWORKS = ("pt", "torch", "pytorch")


@contextmanager
def streaming_torch(options: Options) -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        load = partial(_torch_load, options, _owner_hooks(stack))
        for module in (torch, torch.serialization):
            stack.enter_context(patch_of(module, "load").applied_everywhere(load))
        torch.load.__module__ = "torch"  # where pickle must find it, for `pool.map(torch.load, …)`
        yield


@contextmanager
def streaming_safetensors(options: Options, module: ModuleType) -> Iterator[None]:
    """`load_file` calls the `safe_open` of its module, and so streams however it was imported."""
    with ExitStack() as stack:
        package = sys.modules["safetensors"]
        # Imported inside the block, it has taken the stand-in, which would outlive the block.
        if module is not package and module.safe_open is package.safe_open:
            vars(module)["safe_open"] = getattr(module.safe_open, "__wrapped__", module.safe_open)
        open_file = partial(_safe_open, options, _owner_hooks(stack))
        stack.enter_context(patch_of(module, "safe_open").applied_everywhere(open_file))
        yield


def _owner_hooks(stack: ExitStack) -> Callable[[], None]:
    """Scripts that stream nothing pay nothing for the hooks that lazy tensors need."""

    @lru_cache(None)
    def start() -> None:
        from lazyload import lazy

        if lazy.is_supported():
            from lazyload.patching.owners import materializing_for_owners

            stack.enter_context(materializing_for_owners())

    return start


def _torch_load(
    options: Options, start_hooks: Callable[[], None], load: Any, /, *args: Any, **kwargs: Any
) -> Any:
    file = args[0] if args else kwargs.get("f")
    path, nbytes = regular_file(file)
    if path and path.endswith(".safetensors"):  # a new torch goes on to load_file
        return load(*args, **kwargs)
    obstacle = _obstacle(path, nbytes) or ("it asks for mmap" if kwargs.get("mmap") else None)
    if path and not obstacle:
        with collector_paused():  # or the imports set off a search of all of torch's objects
            from lazyload.patching.held_files import hold
            from lazyload.patching.torch_file import TorchFile

        try:
            opened = TorchFile(hold(path, name_of(file)), options, is_open_ended=True)
        except (CheckpointError, OSError) as error:
            obstacle = str(error)
        else:
            start_hooks()
            rest = {name: value for name, value in kwargs.items() if name != "f"}
            return opened.load(lambda given: load(given, *args[1:], **rest), file)
    result = load(*args, **kwargs)
    _note_original("torch.load", file, nbytes, obstacle)
    return result


def _safe_open(
    options: Options,
    start_hooks: Callable[[], None],
    safe_open: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = {**dict(zip(("filename", "framework", "device"), args)), **kwargs}
    file = given.get("filename")
    if given.get("framework") not in TORCH_FRAMEWORKS or not isinstance(file, (str, os.PathLike)):
        return safe_open(*args, **kwargs)
    path, nbytes = regular_file(file)
    obstacle = _obstacle(path, nbytes)
    if path and not obstacle:
        from lazyload.patching.safetensors_file import open_safetensors

        try:
            opened = open_safetensors(safe_open, given, options)
        except (CheckpointError, OSError) as error:
            obstacle = str(error)
        else:
            start_hooks()
            return opened
    result = safe_open(*args, **kwargs)
    _note_original("safetensors", file, nbytes, obstacle)
    return result


def regular_file(file: Any) -> tuple[str | None, int]:
    """A path to the very bytes that torch would read, if there is one, and their size."""
    if type(file).__name__ == "LocalFileOpener":  # fsspec's, which Lightning uses
        file = getattr(file, "f", None)
    try:
        if type(getattr(file, "raw", file)) is io.FileIO and not file.tell():
            file = f"/proc/self/fd/{file.fileno()}"
        if isinstance(file, (str, os.PathLike)):
            status = os.stat(file)
            if stat.S_ISREG(status.st_mode):
                return os.fsdecode(file), status.st_size
        if type(file) is io.BytesIO:
            return None, len(file.getvalue())  # which shares the memory, as getbuffer does not
    except (OSError, ValueError):  # the original function says what is wrong
        pass
    return None, 0


def name_of(file: Any) -> str:
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if isinstance(name, (str, bytes, os.PathLike)):
        return os.path.abspath(os.fsdecode(name))
    return f"a {type(file).__name__}"


def _obstacle(path: str | None, nbytes: int) -> str | None:
    if path is None:
        return "it is not a file on disk that is read from its start"
    return f"it is under {size(MIN_STREAMED_BYTES)}" if nbytes < MIN_STREAMED_BYTES else None


def _note_original(reader: str, file: Any, nbytes: int, obstacle: str | None) -> None:
    totals.add(other_bytes=nbytes)
    log.info("%s read %s by itself: %s", reader, printable(name_of(file)), obstacle)
