"""A program takes the result of arithmetic for its own, and does as it likes with the sources."""

from __future__ import annotations

import os
import weakref
from contextlib import ExitStack, suppress
from typing import Any

from lazyload.core.expression import sources_of
from lazyload.core.manifest import Source
from lazyload.core.patches import Patch
from lazyload.lazy import lock
from lazyload.lazy.assignment import allow_assignment
from lazyload.lazy.buffer import Buffer, make_real
from lazyload.lazy.joint import OpenEndedReader, readers_of
from lazyload.lazy.reader import Reader
from lazyload.lazy.wrapper import live_tensors
from lazyload.runtime.torch_private import place_of
from lazyload.storage.held import hold_in_place

MAX_HELD_FILES = 128  # of one checkpoint

_with_results: weakref.WeakSet[Reader] = weakref.WeakSet()


def pass_as_real(reader: Reader) -> None:
    """It has a new result. An open-ended reader's files are held and guarded already."""
    allow_assignment(reader)
    for part in reader.parts:
        if not (isinstance(part, OpenEndedReader) or part in _with_results):
            _with_results.add(part)
            stack = ExitStack()
            for patch, replacement in _OPENERS:
                stack.enter_context(patch.applied_everywhere(replacement))
            weakref.finalize(part, stack.close)


def hold_for_results(reader: Reader) -> None:
    """Those that outlive its block keep their values when the files are replaced or deleted."""
    with lock.tensors:
        if reader in _with_results and _unread_results(reader):
            sources = _files_of(reader)
            for source in sources if len(sources) <= MAX_HELD_FILES else ():
                with suppress(OSError):  # then the read will say what is wrong
                    hold_in_place(source)


def _open_to_write(opener: Any, file: Any, *args: Any) -> Any:
    """torch.save empties its file before it reads any tensor."""
    if isinstance(file, (str, os.PathLike)) and os.path.isfile(file):
        with lock.tensors:
            for reader in list(_with_results):
                results = _unread_results(reader)
                if results and any(_lies_in(source, file) for source in _files_of(reader)):
                    make_real(results)
    return opener(file, *args)


def _open_file(opener: Any, file: Any, mode: str) -> Any:
    return _open_to_write(opener, file, mode) if "w" in mode else opener(file, mode)


def _unread_results(reader: Reader) -> list[Buffer]:
    as_saved = {id(spec.tensor) for spec in reader.specs()}
    lazies = (lazy for own in readers_of(reader) for lazy in live_tensors(own))
    buffers = (lazy._view.buffer.owner for lazy in lazies)
    return [own for own in buffers if own.real is None and id(own.source) not in as_saved]


def _files_of(reader: Reader) -> list[Source]:
    sources = sources_of([spec.tensor for spec in reader.specs()])
    return [source for source in sources if type(source) is Source]


def _lies_in(source: Source, file: Any) -> bool:
    paths = [extent.path for extent in source.extents]
    return any(os.path.exists(path) and os.path.samefile(path, file) for path in paths)


# Not those of `patch_of`, on which one replacement would hide another.
_OPENERS = [
    (Patch(*place_of("open_zip_writer")), _open_to_write),
    (Patch(*place_of("open_file")), _open_file),
]
