"""Which rank a call loads, from its arguments and its process group, and when it may read."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Iterator

from lazyload.api.arguments import open_catalog, parse_integer, parse_load_target, parse_reading
from lazyload.api.options import AnyPath, Options
from lazyload.core.expression import sources_of
from lazyload.core.text import counted
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import plain
from lazyload.planning.advice import advise
from lazyload.planning.catalog import Catalog
from lazyload.planning.omissions import log_notes, log_omissions
from lazyload.planning.requests import Plan
from lazyload.planning.specs import Target, TensorSpecs
from lazyload.storage import network_extents, remote_versions

if TYPE_CHECKING:
    from lazyload.distributed.group import Member
    from lazyload.distributed.rendezvous import Rendezvous


@dataclass(frozen=True)
class OpenRank:
    catalog: Catalog
    rank: int
    target: Target
    specs: TensorSpecs
    reading: ReadOptions
    progress: bool | None

    @property
    def settings(self) -> dict[str, object]:
        """What all the ranks of a job must agree on."""
        layout, target = self.catalog.layout, self.target
        return {
            "the saved degree": layout.world_size,
            "the tag": layout.tag,
            "the conversion that wrote the files": layout.conversion,
            "world_size": self.catalog.degree(target),
            "dtype": target.dtype and target.dtype.name,
            "quantize": target.quantize,
        }

    @property
    def module_versions(self) -> dict[str, Any]:
        """A saved state dict's `_metadata`. It goes by the stored names, so a rename voids it."""
        roots = () if self.catalog.selection.rename else self.catalog.layout.probe.roots
        saved = [plain(getattr(root, "module_versions", None)) for root in roots]
        items = [item for each in saved if isinstance(each, dict) for item in each.items()]
        return {prefix: value for prefix, value in items if isinstance(value, dict)}

    def advise(self, share: float) -> str:
        if not self.specs:
            return "Shard the model over more ranks, or free some memory."
        return advise(self.catalog, self.rank, self.target, share)


def open_rank(
    path: AnyPath,
    rank: int | None,
    options: Options,
    member: Member | None,
    collective: bool,
    whole_tree: bool = False,
    takes_packed: bool = False,
) -> OpenRank:
    """With `whole_tree` it has no specs, since the caller will choose among the branches."""
    from lazyload.runtime.memory import require_real_tensors

    target, reading = parse_load_target(options), parse_reading(options)
    require_real_tensors()
    given = None if rank is None else parse_integer("rank", rank)
    index = member.index if member else 0
    source: Options = {**options, "key": None} if whole_tree else options
    catalog = open_catalog(
        path, source, index if given is None else given, whole_tree, takes_packed
    )
    degree = catalog.degree(target)
    expects_all = not target.world_size and (collective or given is None)
    if member and expects_all and member.group_size < degree:
        raise CheckpointError(
            f"{catalog.name} was saved by {degree} ranks, but the group has "
            f"{counted(member.group_size, 'rank')}, so part of the model would be dropped. Pass "
            f"world_size={member.group_size} to reshard it, or world_size={degree} to load only "
            "some of its shards."
        )
    if given is None and member is None and degree > 1:
        raise CheckpointError(
            f"{catalog.name} has {degree} ranks, and there is no process group to tell which one "
            "this is. Pass rank, or world_size=1 to merge them."
        )
    resolved = index % degree if given is None else catalog.resolve_rank(given, target)
    specs = {} if whole_tree else catalog.specs(resolved, target)
    if index == 0 or not collective:
        if whole_tree:
            log_notes(catalog.layout)
        else:
            log_omissions(catalog, target)
    return OpenRank(catalog, resolved, target, specs, reading, options.get("progress"))


@contextmanager
def in_turn(
    rendezvous: Rendezvous | None, opened: OpenRank, plan: Plan
) -> Iterator[tuple[ReadOptions, Progress]]:
    """Starts once the plan is known to fit, and this rank may read."""
    from lazyload.distributed.group import may_have_neighbours, queue_name
    from lazyload.distributed.summaries import Summary, file_hashes
    from lazyload.distributed.turns import take_turn
    from lazyload.runtime import devices

    needs = devices.memory_needs(plan)
    sources = sources_of([request.tensor for request in plan.requests]) if rendezvous else []
    hashes = file_hashes(network_extents(sources))
    versions = remote_versions(opened.catalog.path, sources) if rendezvous else {}
    summary = Summary(
        opened.catalog.name, queue_name(), plan.read_bytes, needs, opened.settings, hashes, versions
    )
    with take_turn(rendezvous, summary, opened.advise, opened.progress) as (display, is_shared):
        reading = replace(
            opened.reading, is_shared=may_have_neighbours() if is_shared is None else is_shared
        )
        yield reading, display
