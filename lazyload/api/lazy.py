"""The call that gives lazy tensors. torch is imported only once it runs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lazyload.api.options import AnyPath, LazyOptions, takes
from lazyload.api.rank import open_rank
from lazyload.core.collector import collector_paused
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import show_progress
from lazyload.errors import UsageError
from lazyload.planning.specs import TensorSpecs, distinct_bytes

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from lazyload.lazy.state_dict import LazyStateDict


@takes(LazyOptions)
def lazy_state_dict(
    path: AnyPath,
    rank: int | None = None,
    **options: Unpack[LazyOptions],
) -> LazyStateDict:
    """A dict of tensors that have no memory until they are copied. It is never collective.

    Views, joins and casts of them read nothing, and `param.copy_(lazy)` reads only the bytes that
    it needs. Any other operation reads that tensor, and goes on. Use it in a `with` block: at its
    end, the parameters and buffers that are still lazy are read, and the files are closed.
    """
    from lazyload.distributed.group import membership
    from lazyload.runtime import torch_private

    require_lazy_tensors("lazy_state_dict")
    with collector_paused():
        opened = open_rank(path, rank, options, membership(None), collective=False)
        state = as_lazy(opened.specs, opened.reading, opened.progress)
    torch_private.set_module_versions(state, opened.module_versions)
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
