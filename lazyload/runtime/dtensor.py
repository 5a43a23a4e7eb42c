"""Which boxes of the whole tensor a DTensor's local shard holds. It takes no collective."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import Any, List, Tuple

import torch

from lazyload.core.strides import Box
from lazyload.errors import CheckpointError
from lazyload.runtime import torch_private

Runs = List[Tuple[int, int]]  # of indexes along one axis


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def local_tensor(tensor: Any) -> torch.Tensor:
    return torch_private.local_shard(tensor) if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def local_boxes(tensor: Any) -> list[tuple[Box, Box]]:
    """Each box of the whole tensor, with its place in the local one."""
    mesh, axes = tensor.device_mesh, [[(0, length)] for length in tensor.shape]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    if any(placement.is_partial() for placement in tensor.placements):
        raise CheckpointError("A DTensor that is a partial sum has no values yet. Redistribute it.")
    for axis in range(len(axes)):
        cuts = [
            (getattr(placement, "split_factor", 1), mesh.size(n), coordinate[n])
            for n, placement in enumerate(tensor.placements)
            if hasattr(placement, "dim") and placement.dim % len(axes) == axis
        ]
        axes[axis] = _shard(axes[axis], cuts)
    lengths = [sum(stop - start for start, stop in runs) for runs in axes]
    if prod(lengths) != local_tensor(tensor).numel() or (
        prod(lengths) and lengths != list(local_tensor(tensor).shape)
    ):
        raise CheckpointError(
            f"A DTensor of shape {list(tensor.shape)} has a local shard of shape "
            f"{list(local_tensor(tensor).shape)}, where its placements give {lengths}."
        )
    return [tuple(zip(*pairs)) if pairs else ((), ()) for pairs in product(*map(_placed, axes))]


def _shard(runs: Runs, cuts: list[tuple[int, int, int]]) -> Runs:
    if not cuts:
        return runs
    (groups, ranks, rank), *later = cuts
    if groups > 1 and groups == prod(count for _, count, _ in later):
        return _chunk(_shard(runs, later), ranks, rank)  # FSDP cuts what tensor parallelism left
    parts = (_chunk(runs, groups, group) for group in range(groups))
    return _shard([run for part in parts for run in _chunk(part, ranks, rank)], later)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As torch.chunk cuts: the last may be short, or empty."""
    length = -(-sum(stop - start for start, stop in runs) // count)
    first, last, found = index * length, (index + 1) * length, []
    for whole, local in _placed(runs):
        begin, end = max(first, local.start), min(last, local.stop)
        if begin < end:
            found.append((whole.start + begin - local.start, whole.start + end - local.start))
    return found


def _placed(runs: Runs) -> list[tuple[slice, slice]]:
    placed, position = [], 0
    for start, stop in runs:
        placed.append((slice(start, stop), slice(position, position + stop - start)))
        position += stop - start
    return placed
