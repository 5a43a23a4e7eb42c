"""The most that torch's CUDA allocator could still hand out."""

from __future__ import annotations

import uuid
from typing import NamedTuple

from lazyload.resources.fit import Need


class GpuMemory(NamedTuple):
    free_bytes: int  # as the driver sees it
    reserved_bytes: int = 0  # by this process's allocator
    allocated_bytes: int = 0  # the part of those that tensors hold
    allowed_bytes: int | None = None  # by the process's memory fraction


def gpu_needs(pool: str, label: str, nbytes: int, memory: GpuMemory) -> list[Need]:
    """Only what surely can't fit is to be refused, so nothing is counted as lost to rounding.

    All that is reserved and not allocated counts as free. The allocator reuses the free blocks of a
    split segment, and gives whole free segments back to the driver when that has too little.
    """
    cached_bytes = memory.reserved_bytes - memory.allocated_bytes
    needs = [Need(pool, label, nbytes, memory.free_bytes, True, cached_bytes)]
    if memory.allowed_bytes is not None:  # it limits new segments, and no other process
        new_bytes = max(memory.allowed_bytes - memory.reserved_bytes, 0)
        label += " under the process's memory fraction"
        needs.append(Need(uuid.uuid4().hex, label, nbytes, new_bytes + cached_bytes))
    return needs
