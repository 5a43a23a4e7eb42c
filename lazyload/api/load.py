"""The calls that load. torch is imported only once one of them runs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Iterator

from lazyload.api.arguments import parse_turns
from lazyload.api.options import AnyPath, IterOptions, LoadOptions, takes
from lazyload.api.rank import in_turn, open_rank
from lazyload.core.collector import collector_paused
from lazyload.engine.executor import Executor
from lazyload.engine.progress import show_progress
from lazyload.planning.requests import plan_reads
from lazyload.planning.specs import distinct
from lazyload.resources.fit import check_fit

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


@takes(LoadOptions)
@collector_paused()  # until its plan is freed, which the collector would otherwise walk
def load_tp_checkpoint(
    path: AnyPath,
    rank: int | None = None,
    **options: Unpack[LoadOptions],
) -> dict[str, torch.Tensor]:
    """Streams one tensor-parallel rank's weights to a device.

    Args:
        path: A checkpoint's root, a tag folder, one file, or a tar or its first part.
        rank: The tensor-parallel rank. By default, the group rank modulo `world_size`.

    Raises:
        CheckpointError: The checkpoint is at fault or does not fit, or another rank failed.
    """
    from lazyload.distributed.group import membership
    from lazyload.distributed.rendezvous import join_rendezvous
    from lazyload.runtime import devices, places
    from lazyload.runtime.calculate import calculate
    from lazyload.runtime.sink import TensorSink

    concurrency, timeout = parse_turns(options)
    member = membership(options.get("group"))
    with join_rendezvous(member, concurrency, timeout) as rendezvous:
        opened = open_rank(
            path,
            rank,
            options,
            member,
            concurrency is not None,
        )
        place, wanted = devices.resolve_device(options.get("device")), distinct(opened.specs)
        plan = plan_reads(places.request_new(wanted, place))
        with in_turn(rendezvous, opened, plan) as turn, Executor(
            plan.requests, *turn, calculate
        ) as executor:
            tensors = places.allocate(wanted, place)
            executor.run(plan.requests, TensorSink(tensors))
    if len(tensors) == len(opened.specs):
        return dict(zip(opened.specs, tensors))
    by_name = {spec.name: tensor for spec, tensor in zip(wanted, tensors)}
    return {name: by_name[spec.name] for name, spec in opened.specs.items()}


@takes(IterOptions)
def iter_tensors(
    path: AnyPath,
    rank: int | None = None,
    **options: Unpack[IterOptions],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields (name, tensor) one at a time, and keeps none. It is never collective.

    A record's checksum is checked before its last tensor is yielded. Where many tensors are views
    of one storage, damage therefore shows only at the last of them.
    """
    from lazyload.distributed.group import may_have_neighbours, membership
    from lazyload.runtime import devices, places
    from lazyload.runtime.calculate import calculate
    from lazyload.runtime.iterate import iterate

    with collector_paused():
        opened = open_rank(
            path,
            rank,
            options,
            membership(None),
            collective=False,
        )
        place, wanted = devices.resolve_device(options.get("device")), distinct(opened.specs)
        plan = plan_reads(places.request_new(wanted, place))
    at_once = replace(plan, allocations={str(place): [max(spec.nbytes for spec in wanted)]})
    needs = devices.memory_needs(at_once)
    check_fit(opened.catalog.name, {0: needs}, lambda _: "That is its largest tensor alone.")

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        display = show_progress("loading", plan.read_bytes, opened.progress)
        reading = replace(opened.reading, is_shared=may_have_neighbours())
        with display, Executor(plan.requests, reading, display, calculate) as executor:
            yield from iterate(executor, opened.specs, plan, place)

    return stream()
