"""One seed for the ranks of a job, so that all give a new weight the same values."""

from __future__ import annotations

import zlib
from typing import Callable

import torch

from lazyload.distributed.group import Member
from lazyload.distributed.rendezvous import Rendezvous


def share_seed(member: Member | None, rendezvous: Rendezvous | None) -> Callable[[], int]:
    """It follows rank 0's generator. The result may be called once the ranks have compared."""
    job_size = member.job_size if member else 1
    if job_size == 1:
        return _own_seed
    if rendezvous is None or rendezvous.member.group_size < job_size:
        return lambda: 0  # the others, who may hold replicas, can't be asked
    if rendezvous.member.index == 0:
        rendezvous.store.set("seed", _own_seed())
    return lambda: int(rendezvous.store.get("seed"))


def _own_seed() -> int:
    return zlib.crc32(bytes(torch.get_rng_state().tolist()))
