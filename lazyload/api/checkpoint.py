"""A checkpoint, described from its headers."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyload.api.arguments import open_catalog, parse_integer
from lazyload.api.options import AnyPath, SourceOptions, takes
from lazyload.core.collector import collector_paused
from lazyload.core.manifest import Shape
from lazyload.core.text import printable
from lazyload.formats.opaque import plain
from lazyload.planning.catalog import Catalog
from lazyload.planning.omissions import log_omissions
from lazyload.planning.specs import Target

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TensorInfo(NamedTuple):
    """A tensor without its values. `dtype` is torch's name for it, such as "float16"."""

    dtype: str
    shape: Shape
    nbytes: int


class Checkpoint:
    """What a checkpoint holds. Made by `open_checkpoint`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def world_size(self) -> int:
        """The tensor-parallel degree that it was saved at."""
        return self._catalog.layout.world_size

    @property
    def passed_over(self) -> dict[str, int]:
        """The keys beside the weights that hold tensors too (an optimizer, an EMA), with counts."""
        return dict(self._catalog.layout.probe.passed_over)

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        """The payload's other values, as plain data."""
        return dict(plain(dict(self._catalog.layout.shard_with_values(0).others)))

    def tensors(self, rank: int = 0) -> dict[str, TensorInfo]:
        """Each tensor's `dtype`, `shape` and `nbytes` on one rank."""
        catalog = self._catalog
        given = parse_integer("rank", rank) or catalog.layout.lone_shard or 0
        with collector_paused():
            specs = catalog.specs(catalog.resolve_rank(given, Target()), Target())
            return {name: TensorInfo(o.dtype.name, o.shape, o.nbytes) for name, o in specs.items()}

    def __repr__(self) -> str:
        layout = self._catalog.layout
        passed = f", passed_over={self.passed_over}" if self.passed_over else ""
        return printable(
            f"Checkpoint({layout.name!r}, {layout.family!r}, world_size={self.world_size}{passed})"
        )


@takes(SourceOptions)
def open_checkpoint(
    path: AnyPath,
    **options: Unpack[SourceOptions],
) -> Checkpoint:
    """Describes a checkpoint from its headers. Reads no tensor data, and imports no torch."""
    with collector_paused():
        catalog = open_catalog(path, options)
        catalog.stored_names(catalog.layout.probe.tensors)  # raises now, and not at first use
        log_omissions(catalog, Target())
    return Checkpoint(catalog)
