"""This process's place in a torch.distributed group."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from lazyload.errors import UsageError
from lazyload.resources.memory import host_name
from lazyload.runtime import torch_private


@dataclass(frozen=True)
class Member:
    index: int  # within the group
    job_ranks: tuple[int, ...]  # each member's rank in the whole job, which is what messages name
    job_size: int
    store: Any  # None for a backend that has none
    world: object  # a new one each time that torch.distributed is initialized

    @property
    def job_rank(self) -> int:
        return self.job_ranks[self.index]

    @property
    def group_size(self) -> int:
        return len(self.job_ranks)


def membership(group: Any) -> Member | None:
    if not (dist.is_available() and dist.is_initialized()):
        if group is not None:
            raise UsageError("group was given, but torch.distributed is not initialized.")
        return None
    index = dist.get_rank(group)
    if index < 0:
        raise UsageError(f"rank {dist.get_rank()} is not a member of the group that it passed.")
    if group is None or group is dist.group.WORLD:
        ranks = tuple(range(dist.get_world_size()))
    else:
        is_old = torch_private.VERSION < (1, 13)
        global_rank = torch_private.old_global_rank if is_old else dist.get_global_rank
        ranks = tuple(global_rank(group, member) for member in range(dist.get_world_size(group)))
    store = None if dist.get_backend() == "mpi" else torch_private.default_store()
    return Member(index, ranks, dist.get_world_size(), store, dist.group.WORLD)


def queue_name() -> str:
    """Ranks with one name take turns. Two torchrun agents are two hosts, even on one machine."""
    return f"{host_name()}/{os.environ.get('GROUP_RANK', '')}"


def may_have_neighbours() -> bool:
    """Whether other ranks of a job may run on this host."""
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    if local.isdigit():
        return int(local) > 1
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def may_be_restarted() -> bool:
    """torchrun's store outlives the processes that it restarts."""
    return "TORCHELASTIC_RESTART_COUNT" in os.environ
