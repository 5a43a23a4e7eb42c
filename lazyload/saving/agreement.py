"""Ranks make sure that they hold one state, and settle who writes which shard of it."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from functools import lru_cache, partial
from math import prod
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple

from lazyload.core.expression import Expression
from lazyload.core.text import log, name_tensors, shortened
from lazyload.distributed.exchange import Exchange
from lazyload.errors import CheckpointError
from lazyload.resources.memory import host_name
from lazyload.saving.shards import Held, as_whole

Checksums = Callable[[Mapping[str, Expression]], Mapping[str, int]]
MAX_LISTED = 5


class Agreement(NamedTuple):
    tensors: dict[str, Expression]  # in one order on all ranks. Tied names have one object.
    spans_hosts: bool


def agree(
    exchange: Exchange,
    held: Mapping[str, Held],
    values: Mapping[str, str],
    buffers: Collection[str],
    checksums: Checksums,
) -> Agreement:
    """`values` has all that must be equal besides the tensors. `buffers` may differ."""
    first: dict[Any, str] = {}
    ties = {name: first.setdefault(held[name].identity, name) for name in sorted(held)}
    untied = {name: held[name] for name in first.values()}
    writes, order, spans_hosts = dict.fromkeys(untied, True), list(held), False
    if exchange.size > 1:
        facts = {**values, **{repr(n): _describe(n, held[n], ties[n]) for n in held}}
        meshes = list(dict.fromkeys(each.mesh for each in untied.values()))
        facts["the number of device meshes"] = str(len(meshes))
        answer = _compare(exchange, untied, facts, order, meshes, buffers, checksums)
        writes = _choose_writers(exchange, untied, answer["coordinates"], meshes, buffers)
        order, spans_hosts = order if answer["is_in_order"] else sorted(order), answer["hosts"] > 1
    whole = {name: as_whole(name, each, writes[name]) for name, each in untied.items()}
    return Agreement({name: whole[ties[name]] for name in order}, spans_hosts)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _describe(name: str, held: Held, tie: str) -> str:
    placed = f" as {held.placements}" if held.placements else ""
    tied = f", tied to {tie!r}" if tie != name else ""
    return f"{held.local.dtype}{list(held.shape)}{placed}{tied}"


def _compare(
    exchange: Exchange,
    held: Mapping[str, Held],
    facts: Mapping[str, str],
    order: list[str],
    meshes: list[Any],
    buffers: Collection[str],
    checksums: Checksums,
) -> dict[str, Any]:
    """Within one mesh, torch vouches that replicas are equal. Beyond it, only their values can."""
    ranks = set(exchange.job_ranks)
    covering = [m for m in meshes if m is not None and ranks.issubset(m.mesh.flatten().tolist())]
    copies = {name: each for name, each in held.items() if each.mesh not in covering}
    sums = checksums({name: each.local for name, each in copies.items()})
    summary = {
        "digest": digest(sorted(facts.items())),
        "order": digest(order),
        "host": host_name(),
        "coordinates": [[] if mesh is None else mesh.get_coordinate() for mesh in meshes],
        "sums": [[_shard_of(each), sums[name]] for name, each in copies.items()],
    }
    answer = exchange.decide(summary, partial(_judge, exchange, list(copies), buffers))
    if "differs" in answer:
        other = answer["differs"]
        told = facts if exchange.index in (0, other) else None
        exchange.decide(told, partial(_explain, exchange.job_ranks[0], exchange.job_ranks[other]))
    return answer  # type: ignore[no-any-return]


def _judge(
    exchange: Exchange, copies: list[str], buffers: Collection[str], summaries: Iterator[Any]
) -> dict[str, Any]:
    digests, orders, hosts, coordinates = set(), set(), set(), []
    sums: dict[tuple[str, str], int] = {}
    unequal: dict[str, int] = {}
    for index, summary in enumerate(summaries):
        digests.add(summary["digest"])
        if len(digests) > 1:
            return {"differs": index}
        orders.add(summary["order"])
        hosts.add(summary["host"])
        coordinates.append(summary["coordinates"])
        for name, (shard, crc) in zip(copies, summary["sums"]):
            if shard is not None and sums.setdefault((name, str(shard)), crc) != crc:
                unequal.setdefault(name, exchange.job_ranks[index])
    if faulty := [name for name in unequal if name not in buffers]:
        raise CheckpointError(
            f"The ranks' states disagree: rank {unequal[faulty[0]]} has other values for "
            f"{name_tensors(faulty)} than the ranks before it, and the file has room for one. "
            "Nothing was saved. Make them equal, make shards DTensors, or let each rank save "
            "them in a file of its own."
        )
    if unequal:
        log.warning(
            "The ranks' buffers differ, and the first rank's are saved: %s", name_tensors(unequal)
        )
    return {"is_in_order": len(orders) == 1, "hosts": len(hosts), "coordinates": coordinates}


def _explain(rank: int, other: int, told: Iterator[Any]) -> None:
    ours, theirs = (facts for facts in told if facts is not None)
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    lines = [f"The states of ranks {rank} and {other} disagree, so nothing was saved."]
    for key in keys[:MAX_LISTED]:
        one, two = (shortened(facts.get(key, "missing"), 200) for facts in (ours, theirs))
        lines.append(f"  {key}: {one} on rank {rank}, {two} on rank {other}")
    if len(keys) > MAX_LISTED:
        lines.append(f"  and {len(keys) - MAX_LISTED:,} more")
    lines.append("Pass the same on every rank. What is a rank's own belongs in a file of its own.")
    raise CheckpointError("\n".join(lines))


def _shard_of(held: Held) -> list[int] | None:
    coordinate = [] if held.mesh is None else held.mesh.get_coordinate()
    return None if coordinate is None else [coordinate[axis] for axis in held.cuts]


def _choose_writers(
    exchange: Exchange,
    held: Mapping[str, Held],
    coordinates: list[Any],
    meshes: list[Any],
    buffers: Collection[str],
) -> dict[str, bool]:
    """Whether this rank writes its shard of each. Replicas take turns, from the largest on."""
    numbers = {mesh: number for number, mesh in enumerate(meshes)}

    @lru_cache(maxsize=None)
    def holders(mesh: int, cuts: tuple[int, ...]) -> dict[tuple[int, ...], list[int]]:
        found = defaultdict(list)
        for index, own in enumerate(coordinates):
            if own[mesh] is not None:
                found[tuple(own[mesh][axis] for axis in cuts)].append(index)
        return found

    writes = {}
    for turn, name in enumerate(sorted(held, key=lambda name: -prod(held[name].shape))):
        each, shard = held[name], _shard_of(held[name])
        by_shard = holders(numbers[each.mesh], each.cuts)
        _require_all_shards(name, each, len(by_shard))
        replicas = [] if shard is None else by_shard[tuple(shard)]
        position = 0 if name in buffers else turn
        writes[name] = bool(replicas) and replicas[position % len(replicas)] == exchange.index
    return writes


def _require_all_shards(name: str, held: Held, found: int) -> None:
    needed = prod(held.mesh.size(axis) for axis in held.cuts)
    if found < needed:
        raise CheckpointError(
            f"{name!r} has {needed} shards, and the ranks of the group hold {found} of them. "
            "Nothing was saved. Pass a group that covers its device mesh, or none."
        )
