"""Each rank's summary of its load, and the queues that follow from comparing them. Pure."""

from __future__ import annotations

import zlib
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, Iterable, NamedTuple, Sequence

from lazyload.core.manifest import Extent
from lazyload.core.text import log, name_ranks
from lazyload.errors import CheckpointError
from lazyload.resources.fit import Advice, Need, check_fit

MAX_FILE_HASHES = 16


@dataclass(frozen=True)
class Summary:
    source: str
    host: str
    read_bytes: int
    needs: list[Need]
    settings: dict[str, Any]  # all ranks must agree on these
    network_files: Sequence[int] = ()  # see `file_hashes`
    versions: dict[str, str] = field(default_factory=dict)  # of remote files

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(value: dict[str, Any]) -> Summary:
        return Summary(**{**value, "needs": [Need(**need) for need in value["needs"]]})


class QueueEntry(NamedTuple):
    """A rank's position in the queue of its host.

    Ranks that read one file from a network are a team. They share a position and read in step, so
    that the page cache serves all but the first, however small it is.
    """

    host: int
    position: int
    team_size: int = 1


def file_hashes(extents: Iterable[Extent]) -> list[int]:
    """A few of the files' hashes. Two ranks that read mostly the same files share some."""
    files = {(extent.path, extent.file_bytes, extent.mtime_ns) for extent in extents}
    return sorted(zlib.crc32(ascii(file).encode()) for file in files)[:MAX_FILE_HASHES]


def compare(
    summaries: Sequence[Summary], job_ranks: Sequence[int], advice: Advice
) -> list[QueueEntry]:
    """Raises for a job that must not start."""
    for setting in summaries[0].settings:
        by_value: dict[str, list[int]] = {}
        for rank, summary in zip(job_ranks, summaries):
            by_value.setdefault(repr(summary.settings.get(setting)), []).append(rank)
        if len(by_value) > 1:
            sides = "; ".join(f"{value} on {name_ranks(who)}" for value, who in by_value.items())
            raise CheckpointError(
                f"The ranks disagree on {setting}: {sides}. Give every rank the same checkpoint "
                "and the same options."
            )
    pinned: dict[str, str] = {}
    for summary in summaries:
        if any(pinned.setdefault(file, own) != own for file, own in summary.versions.items()):
            raise CheckpointError(
                f"{summary.source} was replaced while the ranks opened it, so they would load "
                "different versions. Load it again."
            )
    needs = {rank: summary.needs for rank, summary in zip(job_ranks, summaries)}
    _warn_of_shared_gpus(needs)
    check_fit(summaries[0].source, needs, advice)

    hosts: dict[str, list[list[int]]] = {}
    team_of: dict[tuple[str, int], list[int]] = {}
    for index, summary in enumerate(summaries):
        files = [(summary.host, file) for file in summary.network_files]
        team = next((team_of[file] for file in files if file in team_of), [])
        if not team:
            hosts.setdefault(summary.host, []).append(team)
        team.append(index)
        team_of.update(dict.fromkeys(files, team))
    entries = {}
    for host, teams in enumerate(hosts.values()):
        for position, team in zip(accumulate(map(len, teams), initial=0), teams):
            entries.update(dict.fromkeys(team, QueueEntry(host, position, len(team))))
    return [entries[index] for index in range(len(summaries))]


def _warn_of_shared_gpus(needs: dict[int, list[Need]]) -> None:
    users: dict[str, list[int]] = {}
    for rank, own in needs.items():
        for need in own:
            if need.is_gpu:
                users.setdefault(need.pool, []).append(rank)
    sharers = next((ranks for ranks in users.values() if len(ranks) > 1), None)
    if sharers:
        log.warning(
            "%s all load to the same GPU. If each should have its own, call "
            "torch.cuda.set_device(local_rank) first, or pass device.",
            name_ranks(sharers),
        )
