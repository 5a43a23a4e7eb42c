"""Whether a result fits in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterable, Mapping

from lazyload.core.text import name_ranks, size
from lazyload.errors import CheckpointError

# Takes the share of its present size that the result must shrink to.
Advice = Callable[[float], str]


@dataclass(frozen=True)
class Need:
    """What one rank wants from one pool of memory, and what it saw free there."""

    pool: str
    label: str
    nbytes: int
    free_bytes: int
    is_gpu: bool = False
    cached_bytes: int = 0  # more that is free, but only to this rank


def check_fit(source: str, needs_by_rank: Mapping[int, Iterable[Need]], advice: Advice) -> None:
    """Adds up the needs of all the ranks that share a pool."""
    pools: dict[str, dict[int, Need]] = {}
    for rank, needs in needs_by_rank.items():
        for need in needs:
            pools.setdefault(need.pool, {})[rank] = need
    for needs_of in pools.values():
        total = sum(need.nbytes for need in needs_of.values())
        first = max(needs_of.values(), key=lambda need: need.free_bytes)
        free_bytes = first.free_bytes + sum(need.cached_bytes for need in needs_of.values())
        if total <= free_bytes:
            continue
        who = "the result needs"
        if len(needs_by_rank) > 1:
            who = f"{name_ranks(needs_of)} {'together need' if len(needs_of) > 1 else 'needs'}"
        crowded = first.is_gpu and len(needs_of) > 1
        raise CheckpointError(
            f"{source} does not fit: {who} {size(total)} of {first.label}, and "
            f"{size(free_bytes)} is free.\n{advice(free_bytes / total)}"
            + ("\nTo give each rank its own GPU, call torch.cuda.set_device." if crowded else "")
        )
