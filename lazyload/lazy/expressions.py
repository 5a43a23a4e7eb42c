"""From expressions to lazy tensors and back. It can be imported on a torch that has none."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Iterable, Mapping

import torch

from lazyload import lazy
from lazyload.core.collector import collector_paused
from lazyload.core.dtypes import UINT8
from lazyload.core.expression import Expression, sources_of
from lazyload.core.manifest import Inline, Record, Source, Stored
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.errors import UsageError, inaccessible
from lazyload.lazy import lock
from lazyload.lazy.buffer import View
from lazyload.lazy.reader import Reader
from lazyload.planning.specs import TensorSpec
from lazyload.storage.held import HeldPath, hold_in_place, unheld_paths

_ZERO_BYTES = Stored(UINT8, (16,), 16, Record(Inline("zeros", 16, bytes(16)), 0, 16, None))
_ZEROS = TensorSpec("(zeros)", _ZERO_BYTES)


def lazy_tensors(
    expressions: Mapping[str, Expression], options: ReadOptions | None = None
) -> dict[str, torch.Tensor]:
    """On the CPU. They keep no file open between reads, and can be padded with `new_zeros`."""
    if not lazy.is_supported():
        raise UsageError(lazy.unsupported("Rearranging tensors without reading them"))
    from lazyload.lazy.state_dict import lazy_tensor

    with collector_paused(), torch.inference_mode(False):
        specs = {name: TensorSpec(name, tensor) for name, tensor in expressions.items()}
        with_zeros = {**specs, _ZEROS.name: _ZEROS}
        reader = Reader(with_zeros, options or ReadOptions(), Progress())
        reader.zeros = _ZERO_BYTES
        reader.close()
        return {name: lazy_tensor(spec, reader) for name, spec in specs.items()}


def expression_of(tensor: torch.Tensor) -> Expression | None:
    """What a lazy tensor stands for now, in its shape. With None, ask `real_of` for its values.

    That is so for a plain tensor, for one that has been read, and for a few irregular views.
    """
    with lock.tensors:
        view = _view_of(tensor)
        return view and view.expression()


def real_of(tensor: torch.Tensor) -> torch.Tensor:
    """A lazy tensor's values, which are read if they must be and are not to be written, or any
    other tensor itself."""
    with lock.tensors:
        view = _view_of(tensor)
        return tensor if view is None else view.read()


def read_options_of(tensors: Iterable[torch.Tensor]) -> ReadOptions:
    """Those of the first lazy tensor's source. They verify if any source was opened to."""
    readers = dict.fromkeys(view.buffer.reader for view in map(_view_of, tensors) if view)
    options = [reader.options for reader in readers] or [ReadOptions()]
    return replace(options[0], verify=any(each.verify for each in options))


def hold_before_replacing(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Lazy tensors keep their values when these files, or folders, are renamed over or deleted."""
    prefixes = tuple(place + os.sep for path in paths for place in _places(os.fspath(path)))
    hold = lru_cache(None)(HeldPath)

    @lru_cache(None)
    def is_replaced(source: Source) -> bool:
        places = [place for path in unheld_paths(source) for place in _places(path)]
        return any((place + os.sep).startswith(prefixes) for place in places)

    with lock.tensors:
        for reader in list(Reader.live):
            sources: list[Any] = sources_of([spec.tensor for spec in reader.specs()])
            sources = [own for own in sources if type(own) is Source and is_replaced(own)]
            for source in sources:
                try:
                    with suppress(FileNotFoundError):  # its tensors raise, as they did before
                        hold_in_place(source, hold)
                except OSError as error:
                    raise inaccessible(source.name, error) from None
            if sources:
                reader.reopen()


def _places(path: str) -> set[str]:
    """Where it leads, and where it stands if it is a link."""
    folder, name = os.path.split(os.path.abspath(path))
    return {os.path.realpath(path), os.path.join(os.path.realpath(folder), name)}


def _view_of(tensor: Any) -> View | None:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return None
    view = getattr(tensor, "__dict__", {}).get("_view")
    return view if type(view) is View else None
