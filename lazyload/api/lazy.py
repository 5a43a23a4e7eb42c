"""The call that gives lazy tensors. torch is imported only once it runs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lazyload.api.arguments import (
    BUFFER_SIZE,
    AnyPath,
    Choice,
    Patterns,
    Rename,
    Rules,
    parse_reading,
    parse_target,
)
from lazyload.api.rank import open_rank
from lazyload.core.collector import collector_paused
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import show_progress
from lazyload.errors import UsageError
from lazyload.planning.specs import TensorSpecs, distinct_bytes

if TYPE_CHECKING:
    import torch

    from lazyload.lazy.state_dict import LazyStateDict


def lazy_state_dict(
    path: AnyPath,
    rank: int | None = None,
    *,
    world_size: int | None = None,
    dtype: torch.dtype | str | None = None,
    key: str | None = None,
    rules: Rules | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    rename: Rename | None = None,
    variant: str | None = None,
    verify: bool = True,
    io: str = "auto",
    buffer_size: int | str = BUFFER_SIZE,
    progress: bool | None = None,
) -> LazyStateDict:
    """A dict of tensors that have no memory until they are copied. It is never collective.

    Views, joins and casts of them read nothing, and `param.copy_(lazy)` reads only the bytes that
    it needs. Any other operation reads that tensor, and goes on. Use it in a `with` block: at its
    end, the parameters and buffers that are still lazy are read, and the files are closed.

    The options are those of `load_tp_checkpoint`.
    """
    from lazyload.distributed.group import membership

    require_lazy_tensors("lazy_state_dict")
    with collector_paused():
        target, reading = (
            parse_target(world_size, dtype, None),
            parse_reading(verify, io, buffer_size),
        )
        choice = Choice(key, rules, include, exclude, rename, variant)
        opened = open_rank(path, rank, target, choice, membership(None), collective=False)
        state = as_lazy(opened.specs, reading, progress)
    state._metadata = opened.module_versions
    return state


def require_lazy_tensors(what: str) -> None:
    from lazyload import lazy

    if not lazy.is_supported():
        raise UsageError(f"{lazy.unsupported(what)} load_tp_checkpoint and load_into work without.")


def as_lazy(specs: TensorSpecs, reading: ReadOptions, progress: bool | None) -> LazyStateDict:
    from lazyload.distributed.group import may_have_neighbours
    from lazyload.lazy.reader import Reader
    from lazyload.lazy.state_dict import LazyStateDict

    display = show_progress("loading", distinct_bytes(specs), progress)
    options = replace(reading, is_shared=may_have_neighbours())
    return LazyStateDict(specs, Reader(specs, options, display))
