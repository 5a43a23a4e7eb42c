"""`load`: torch.load's result, with lazy tensors. torch is imported only once it runs."""

from __future__ import annotations

import errno
import inspect
import os
import pickle
import re
from dataclasses import replace
from functools import partial
from io import BufferedReader
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable

from lazyload.api.arguments import parse_reading, parse_source
from lazyload.api.options import Options, ReadingOptions, takes
from lazyload.core.manifest import Source
from lazyload.core.patches import patch_of
from lazyload.core.text import log, printable
from lazyload.errors import CheckpointError, RemoteError, UsageError
from lazyload.formats import HEAD_BYTES, open_file, safetensors, torch_legacy, torch_zip
from lazyload.layouts import open_layout
from lazyload.layouts.base import Layout, Query
from lazyload.layouts.single import SingleFile
from lazyload.patching.held_files import hold_in_place
from lazyload.patching.loaders import name_of, regular_file
from lazyload.patching.storages import NotStreamable
from lazyload.storage import scheme_of
from lazyload.storage.local import LOCAL
from lazyload.storage.locate import locate
from lazyload.storage.reader import Reader

if TYPE_CHECKING:
    from typing_extensions import Unpack

SAFE_TORCH = (2, 6)  # an earlier weights_only lets a file in the tar format run code


class Refused(CheckpointError, pickle.UnpicklingError):
    """The file names a class or function that is not known to be safe."""


class NotFound(CheckpointError, FileNotFoundError):
    errno = errno.ENOENT


@takes(ReadingOptions)
def load(
    f: Any,
    map_location: Any = None,
    *,
    weights_only: bool = True,
    **options: Unpack[ReadingOptions],
) -> Any:
    """What `torch.load` returns, with tensors that have no memory until they are used.

    `f` is a path, an open file or a URL, of a torch.save file, a safetensors file or a folder. With
    `weights_only=False` the file's code runs, as it does in torch. On a torch without lazy tensors,
    the tensors map the file.
    """
    from lazyload.patching.trees import load_tree

    parse_reading(options)
    torch_load = partial(_torch_load, name_of(f), map_location, weights_only is not False)
    found = _find(f)
    if found is None:
        return torch_load(f)
    if isinstance(found, Layout):
        return load_tree(found.name, _only_tree(found), map_location, options)
    if _format_of(found) is safetensors:
        return load_tree(found.name, open_file(found).payload, map_location, options)
    return _load_torch_file(found, f, torch_load, options)


def _find(f: Any) -> Source | Layout | None:
    """None for a file object that only torch can read."""
    if not isinstance(f, (str, os.PathLike)):
        if not hasattr(f, "read"):
            raise UsageError(f"load takes a path, a URL or an open file, not {type(f).__name__}.")
        path, _ = regular_file(f)
        return replace(LOCAL.stat(path), name=name_of(f)) if path else None
    path = parse_source(f)
    try:
        found = locate(path)
    except CheckpointError as error:
        if scheme_of(path) or os.path.exists(path):
            raise
        raise NotFound(str(error)) from None
    if isinstance(found, Source) and _format_of(found):
        return found
    layout = open_layout(path, Query(may_be_empty=True))
    return layout.shard(0).files[0].source if isinstance(layout, SingleFile) else layout


def _format_of(source: Source) -> ModuleType | None:
    with Reader(source) as reader:
        head = reader.read(HEAD_BYTES)
    formats = (torch_zip, torch_legacy, safetensors)
    return next((each for each in formats if each.recognises(head)), None)


def _only_tree(layout: Layout) -> Any:
    if layout.world_size > 1:
        raise CheckpointError(
            f"{layout.name} was saved by {layout.world_size} ranks, each with its own part of the "
            "model. Pass one rank's file, or use lazy_state_dict, which merges and reshards them."
        )
    return layout.tree(0)


def _load_torch_file(
    source: Source, f: Any, torch_load: Callable[[Any], Any], options: Options
) -> Any:
    from lazyload.patching.torch_file import SourceFile, TorchFile

    try:
        hold_in_place(source)
        opened = TorchFile(source, options, is_open_ended=False)
    except RemoteError:
        raise
    except CheckpointError as obstacle:
        log.info("torch.load read %s by itself: %s", printable(source.name), obstacle)
        is_damaged = not isinstance(obstacle, NotStreamable)
        try:
            with SourceFile(source) as stream:
                return torch_load(f if hasattr(f, "read") else BufferedReader(stream))
        except Exception as error:
            if is_damaged and not isinstance(error, Refused):
                raise obstacle from error  # it names the file and the cause
            raise
    return opened.load(torch_load, f)


def _torch_load(name: str, map_location: Any, weights_only: bool, file: Any) -> Any:
    import torch

    from lazyload.patching import restricted_pickle
    from lazyload.runtime.torch_private import VERSION

    load = inspect.unwrap(torch.serialization.load)  # not the one that `patch` puts there
    trusting = (
        {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
    )
    if not weights_only:
        return load(file, map_location, **trusting)
    try:
        if VERSION >= SAFE_TORCH:
            return load(file, map_location, weights_only=True)
        with patch_of(torch.jit, "load").applied(partial(_refuse_program, name)):
            return load(file, map_location, restricted_pickle, **trusting)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        detail = str(error).partition("WeightsUnpickler error:")[2].strip() or str(error)
        cause = f"it names {named[1]}, which is not known to be safe" if named else detail
        raise Refused(
            f"{name} is refused: {cause.splitlines()[0][:300]}. If you trust the file, pass "
            "weights_only=False, which runs its code."
        ) from None


def _refuse_program(name: str, *_: Any, **__: Any) -> None:
    raise Refused(
        f"{name} is refused: it is a TorchScript program. If you trust the file, pass "
        "weights_only=False, which runs its code."
    )
