"""Files whose names give a rank, such as vLLM's, DeepSeek's and TensorRT-LLM's."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterable, NamedTuple

from lazyload.core.training_state import mentions_training_state
from lazyload.errors import CheckpointError, NoWeights
from lazyload.formats.opaque import attributes
from lazyload.formats.payload import Shard
from lazyload.layouts import fsdp
from lazyload.layouts.base import Layout, Query, count_ranks, positive, unite
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.huggingface import files
from lazyload.layouts.parts import check_last_rank
from lazyload.storage.base import Folder

_RANK, _DEGREE = r"(?P<rank>\d{1,5})(?!\d)", r"(?P<degree>[1-9]\d{0,4}|0+[1-9]\d{0,3})(?!\d)"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<=model){_RANK}-mp{_DEGREE}",
        rf"(?<![a-z])(?:rank|tp)[-_]?{_RANK}(?:[-_]of[-_]{_DEGREE})?"
        r"(?:[-_]part[-_]?(?P<part>\d{1,5})(?!\d))?",
        rf"^consolidated\.{_RANK}(?=\.)",
    )
]


class RankFile(NamedTuple):
    name: str
    template: str  # the name, with {rank} and {part} for its numbers
    rank: int
    part: int | None
    degree: int | None


def parse(name: str) -> RankFile | None:
    match = next(filter(None, (pattern.search(name) for pattern in _PATTERNS)), None)
    if match is None or re.search("[{}]", name):
        return None
    numbers = {key: text for key, text in match.groupdict().items() if text}
    template = name
    for key in filter(numbers.__contains__, ("part", "rank")):
        template = f"{template[: match.start(key)]}{{{key}}}{template[match.end(key) :]}"
    part, degree = (int(numbers[key]) if key in numbers else None for key in ("part", "degree"))
    return RankFile(name, template, int(numbers["rank"]), part, degree)


def rank_set(names: Iterable[str], template: str) -> list[RankFile]:
    """Empty where the numbers may mean something else, as in `lora_rank16.pt`."""
    found = [file for file in map(parse, names) if file and file.template == template]
    ranks = {file.rank for file in found}
    is_stated = any(file.degree or file.part is not None for file in found)
    return found if is_stated or (0 in ranks and len(ranks) > 1) else []


def detect(folder: Folder, query: Query) -> Layout | None:
    """Only where they are all the weights files that the folder has."""
    names = [match[0] for match in folder.matches(files.WEIGHTS_FILE)]
    names = [n for n in names if files.may_be_weights(n) and not mentions_training_state(n)]
    first = parse(names[0]) if names else None
    if first is None or folder.subfolder(first.name):
        return None
    found = rank_set(names, first.template) or ([first] if _stated_degree(folder, first) else [])
    if len(found) != len(names):
        return None
    if len({(file.rank, file.part) for file in found}) < len(found):
        return None  # numbers that differ only in their zeros
    layout = RankFiles(folder, query, found)
    own = layout.names_of(query.probe_shard % layout.world_size)
    if len(own) == 1 and fsdp.holds_parts(query.open(folder.file(own[0])), query.key):
        return fsdp.Fsdp(folder, query, [file.name for file in sorted(found, key=_order)])
    try:
        layout.shard(query.probe_shard % layout.world_size)
    except NoWeights:  # each rank's random state, say
        return None
    return layout


def _order(file: RankFile) -> tuple[int, int]:
    return file.rank, file.part or 0


def _stated_degree(folder: Folder, file: RankFile) -> int | None:
    """In the name, or in TensorRT-LLM's config."""
    if file.degree or file.template != "rank{rank}.safetensors":
        return file.degree
    config = Layout(folder, Query()).settings(HF_CONFIG)
    return positive(attributes(config.get("mapping")).get("world_size"))


class RankFiles(Layout):
    """Nothing records how the ranks join, so each is given as it was saved."""

    family = "rank files"

    def __init__(self, folder: Folder, query: Query, found: list[RankFile]) -> None:
        super().__init__(folder, query)
        self._found, template = sorted(found, key=_order), found[0].template
        self._stated = _stated_degree(folder, found[0])
        self.world_size = count_ranks(
            folder,
            {file.rank for file in found},
            lambda rank: template.format(rank=rank, part="*"),
            self._stated,
        )
        parts = {file.part or 0 for file in found}
        first = min(*parts, 0 if template.endswith("-part-{part}.safetensors") else 1)
        places = set(map(_order, found))
        wanted = ((r, p) for r in range(self.world_size) for p in range(first, max(parts) + 1))
        lost = next((place for place in wanted if place not in places), None)
        if lost:
            name = template.format(rank=lost[0], part=lost[1])
            raise CheckpointError(f"{folder.path} is missing {name}. Download or copy it.")

    def names_of(self, rank: int) -> list[str]:
        return [file.name for file in self._found if file.rank == rank]

    def read_shard(self, index: int) -> Shard:
        names = self.names_of(index)
        shards = self.folder.for_each(lambda n: self.read_weights(self.folder.file(n)), names)
        shard = unite(self.name, shards)
        if not self._stated and self.query.key != "":
            check_last_rank(self.name, shard.tensors, self.settings(HF_CONFIG), self.world_size)
        return replace(shard, payload=shards[0].payload) if len(shards) == 1 else shard
