"""The calls that load. torch is imported only once one of them runs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterator

from lazyload.api.arguments import (
    BUFFER_SIZE,
    AnyPath,
    Choice,
    Patterns,
    Rename,
    Rules,
    check_turns,
    parse_reading,
    parse_target,
)
from lazyload.api.rank import in_turn, open_rank
from lazyload.core.collector import collector_paused
from lazyload.engine.executor import Executor
from lazyload.engine.progress import show_progress
from lazyload.planning.requests import plan_reads
from lazyload.planning.specs import distinct
from lazyload.resources.fit import check_fit

if TYPE_CHECKING:
    import torch


@collector_paused()  # until its plan is freed, which the collector would otherwise walk
def load_tp_checkpoint(
    path: AnyPath,
    rank: int | None = None,
    *,
    world_size: int | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    key: str | None = None,
    rules: Rules | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    rename: Rename | None = None,
    variant: str | None = None,
    group: Any = None,
    concurrency: int | None = 1,
    timeout: float = 600,
    verify: bool = True,
    io: str = "auto",
    buffer_size: int | str = BUFFER_SIZE,
    progress: bool | None = None,
) -> dict[str, torch.Tensor]:
    """Streams one tensor-parallel rank's weights to a device.

    Args:
        path: A checkpoint's root, a tag folder, one file, or a tar or its first part.
        rank: The tensor-parallel rank. By default, the group rank modulo `world_size`.
        world_size: The degree to load for; by default the saved one. 1 merges.
        device: By default the current CUDA device, else the CPU.
        dtype: Casts floating-point tensors. An overflow is an error.
        quantize: "int8" or "int4", in GLM-130B's format, for the linear layers.
        key: Where the weights sit in the payload; "" for all of it.
        rules: Glob patterns to `Split` or `Replicate`, ahead of the layout's own.
        include: Glob patterns of the stored names to load. Each must match.
        exclude: Glob patterns of the stored names to leave out.
        rename: Regular expressions to their replacements, applied in order.
        variant: As in transformers: "fp16" picks model.fp16.safetensors.
        group: The process group that takes turns; by default the whole job.
        concurrency: Ranks of one host that read at once. None: the call is not collective.
        timeout: Seconds to wait for a rank that does not arrive, or makes no progress.
        verify: Check the stored CRCs.
        io: "auto", "mmap", "pread" or "direct".
        buffer_size: The most memory that reads in flight may hold: bytes, or text such as "64MiB".
        progress: Show progress on stderr. By default, when it is a terminal.

    Raises:
        CheckpointError: The checkpoint is at fault or does not fit, or another rank failed.
    """
    from lazyload.distributed.group import membership
    from lazyload.distributed.rendezvous import join_rendezvous
    from lazyload.runtime import devices, places
    from lazyload.runtime.calculate import calculate
    from lazyload.runtime.sink import TensorSink

    check_turns(concurrency, timeout)
    member = membership(group)
    with join_rendezvous(member, concurrency, timeout) as rendezvous:
        target, reading = (
            parse_target(world_size, dtype, quantize),
            parse_reading(verify, io, buffer_size),
        )
        opened = open_rank(
            path,
            rank,
            target,
            Choice(key, rules, include, exclude, rename, variant),
            member,
            concurrency is not None,
        )
        place, wanted = devices.resolve_device(device), distinct(opened.specs)
        plan = plan_reads(places.request_new(wanted, place))
        with in_turn(rendezvous, opened, plan, reading, progress) as turn, Executor(
            plan.requests, *turn, calculate
        ) as executor:
            tensors = places.allocate(wanted, place)
            executor.run(plan.requests, TensorSink(tensors))
    if len(tensors) == len(opened.specs):
        return dict(zip(opened.specs, tensors))
    by_name = {spec.name: tensor for spec, tensor in zip(wanted, tensors)}
    return {name: by_name[spec.name] for name, spec in opened.specs.items()}


def iter_tensors(
    path: AnyPath,
    rank: int | None = None,
    *,
    world_size: int | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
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
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields (name, tensor) one at a time, and keeps none. It is never collective.

    A record's checksum is checked before its last tensor is yielded. Where many tensors are views
    of one storage, damage therefore shows only at the last of them.

    The options are those of `load_tp_checkpoint`.
    """
    from lazyload.distributed.group import may_have_neighbours, membership
    from lazyload.runtime import devices, places
    from lazyload.runtime.calculate import calculate
    from lazyload.runtime.iterate import iterate

    with collector_paused():
        target, reading = (
            parse_target(world_size, dtype, quantize),
            parse_reading(verify, io, buffer_size),
        )
        opened = open_rank(
            path,
            rank,
            target,
            Choice(key, rules, include, exclude, rename, variant),
            membership(None),
            collective=False,
        )
        place, wanted = devices.resolve_device(device), distinct(opened.specs)
        plan = plan_reads(places.request_new(wanted, place))
    at_once = replace(plan, allocations={str(place): [max(spec.nbytes for spec in wanted)]})
    needs = devices.memory_needs(at_once)
    check_fit(opened.catalog.name, {0: needs}, lambda _: "That is its largest tensor alone.")

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        display = show_progress("loading", plan.read_bytes, progress)
        options = replace(reading, is_shared=may_have_neighbours())
        with display, Executor(plan.requests, options, display, calculate) as executor:
            yield from iterate(executor, opened.specs, plan, place)

    return stream()
