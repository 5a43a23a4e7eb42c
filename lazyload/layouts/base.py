"""What a family of checkpoints must say, and what most of them share."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from math import prod
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression
from lazyload.core.limits import MAX_RANKS
from lazyload.core.manifest import Shape, Source
from lazyload.core.text import counted, listing
from lazyload.errors import CheckpointError
from lazyload.formats import open_file
from lazyload.formats.payload import Shard, select
from lazyload.formats.side_files import read_json
from lazyload.formats.tensor_classes import Packed
from lazyload.formats.tensor_file import Deferred, TensorFile
from lazyload.layouts.corrections import HF_CONFIG, NEMO_CONFIG, correct
from lazyload.layouts.parts import refuse_placeholders, refuse_slices
from lazyload.rules import HeadSplit, Rule, RuleIndex, RuleTable, Split, Unsettled
from lazyload.storage.base import Folder

# A conversion copies these even from the folder above the source.
CONFIG_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    HF_CONFIG,
    "generation_config.json",
    "merges.txt",
    "model_config.json",
    NEMO_CONFIG,
    "neox_config.yml",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)

GLM_LINEAR = (
    "*.query_key_value.weight",
    "*attention.dense.weight",
    "*.dense_h_to_4h.weight",
    "*.dense_4h_to_h.weight",
)
LLAMA_LINEAR = (
    *(f"*.{layer}_proj.weight" for layer in ("q", "k", "v", "o", "gate", "up", "down")),
    *(f"*.{layer}_proj.weight" for layer in ("qkv", "gate_up")),
)
ROWS, GLU = Split(0), Split(0, parts=(1, 1))


@dataclass(frozen=True)
class Query:
    """One opening of a checkpoint: what the caller asks for, and the indexes read so far."""

    key: str | None = None
    # Settings are read from this shard, so that a rank need open no other's files.
    probe_shard: int = 0
    variant: str | None = None
    may_be_empty: bool = False  # for those who want the tree, which need hold no tensors
    # For a model that can take them, the packed tensors by their first parts, which stand for them.
    packed: dict[Expression, Packed] | None = field(default=None, compare=False)
    _files: dict[tuple[object, ...], TensorFile] = field(default_factory=dict, compare=False)

    @property
    def wants_weights(self) -> bool:
        """Rather than whatever is stored."""
        return self.key != "" and not self.may_be_empty

    def resolve(self, tensor: Deferred, name: str) -> Expression:
        if self.packed is None or not isinstance(tensor, Packed):
            return tensor.resolve(name)
        first = next(iter(tensor.parts.values()))
        known = self.packed.setdefault(first, tensor)
        return first if known.parts == tensor.parts else tensor.resolve(name)

    def open(self, source: Source) -> TensorFile:
        """Parses a file's index once, however many families look at it."""
        identity = source.name, source.extents
        if identity not in self._files:
            self._files[identity] = open_file(source)
        return self._files[identity]

    def open_all(self, folder: Folder, names: Iterable[str]) -> list[TensorFile]:
        return folder.for_each(lambda name: self.open(folder.file(name)), names)


class Layout:
    """A subclass sets `family` and `world_size`, and overrides `read_shard` and `rule_table`."""

    family = "unknown"
    world_size = 1
    linear: Sequence[str] = GLM_LINEAR + LLAMA_LINEAR  # the weights that `quantize` applies to
    tag = ""  # the folder's name, where a file such as `latest` chooses among several
    conversion = ""  # see `Stamp`
    # For one file out of several: which shard it is, and their number if the file tells.
    lone_shard: int | None = None
    lone_degree: int | None = None
    is_part = False  # of a model, so that it serves its own rank, but is never merged or converted
    # For a folder of transformers, diffusers or peft: what it calls safetensors, and its index.
    stem = ""
    index_file = ""
    root: Folder | None = None  # what the caller's path stands for, unless that is one file
    # Where a config or an adapter was added: their paths, and all of them that decides the values.
    inputs: Sequence[str] = ()
    recipe: Sequence[object] = ()

    def __init__(self, folder: Folder, query: Query) -> None:
        self.folder, self.query, self.name = folder, query, folder.path
        self.notes: list[str] = []  # warnings about what was chosen
        self._shards: dict[int, Shard] = {}
        self._parsed_settings: dict[str, dict[str, Any]] = {}

    def read_shard(self, index: int) -> Shard:
        """What one rank of the saved degree held."""
        raise NotImplementedError

    def rule_table(self) -> RuleTable:
        """Glob patterns to rules. Its faults never stop a load at the saved degree.

        A final `.*` stands for `.weight` and `.bias` only: a norm or an adapter that lives under
        a layer's name is not split like that layer.
        """
        return {}

    def shard(self, index: int) -> Shard:
        if index not in self._shards:
            shard = self.read_shard(index)
            if self.query.wants_weights:
                refuse_placeholders(self.name, shard.tensors)
                for file in shard.files:
                    refuse_slices(file)
            self._shards[index] = shard
        return self._shards[index]

    def shard_with_values(self, index: int) -> Shard:
        """With all the plain values in `others` and `roots`, which some families read only now."""
        return self.shard(index)

    def tree(self, index: int) -> Any:
        """All that one rank saved, nested as it was: the weights, and what lay beside them."""
        return self.shard(index).tree

    def all_shards(self) -> list[Shard]:
        return self.folder.for_each(self.shard, range(self.world_size))

    @property
    def probe(self) -> Shard:
        return self.shard(self.query.probe_shard % self.world_size)

    def rule_for(self, name: str) -> Rule | None:
        rule = self._rules.first_match(name)
        return rule(name) if callable(rule) else rule

    def rule_warnings(self) -> dict[str, list[str]]:
        """Warnings about rules that are only a guess, each with the names that it concerns."""
        return {}

    def is_linear(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.linear)

    def read_weights(self, source: Source) -> Shard:
        query = self.query
        return select(query.open(source), query.key, query.may_be_empty, query.resolve)

    @cached_property
    def config_folders(self) -> list[Folder]:
        """Config files are beside the weights, or beside `latest`, or some in each place."""
        folder, parent = self.folder, self.folder.parent
        if self.tag and (parent.has("latest") or not any(map(folder.has, CONFIG_FILES))):
            return [folder, parent]
        return [folder]

    def config_file(self, name: str) -> Source | None:
        return next((folder.file(name) for folder in self.config_folders if folder.has(name)), None)

    def settings(self, name: str) -> dict[str, Any]:
        if name not in self._parsed_settings:
            source = self.config_file(name)
            self._parsed_settings[name] = read_json(source) if source else {}
        return self._parsed_settings[name]

    def correct_configs(
        self, files: Mapping[str, Source], world_size: int, dtype: DType | None
    ) -> dict[str, Source | bytes]:
        """The side files, with the configs among them corrected for a conversion's changes."""
        return {name: correct(name, source, world_size, dtype) for name, source in files.items()}

    @cached_property
    def _rules(self) -> RuleIndex[Rule | Callable[[str], Rule | None]]:
        try:
            table = self.rule_table()
        except CheckpointError as error:  # the caller's own rules may still do
            table = {"*": Unsettled(str(error))}
        expanded: dict[str, Rule | Callable[[str], Rule | None]] = {}
        for pattern, rule in table.items():
            for ending in (".weight", ".bias"):
                expanded.setdefault(re.sub(r"\.\*$", ending, pattern), rule)
        return RuleIndex(expanded)


def count_ranks(
    folder: Folder, found: Collection[int], file_name: Callable[[int], str], *recorded: object
) -> int:
    """The number of ranks, once none is missing. The first valid `recorded` degree counts."""
    stated = next(filter(None, map(positive, recorded)), None)
    degree = stated or max(found) + 1
    if degree > MAX_RANKS:
        raise CheckpointError(f"{folder.path} claims more than the limit of {MAX_RANKS:,} ranks.")
    lost = [file_name(rank) for rank in range(degree) if rank not in found]
    if lost:
        raise CheckpointError(
            f"{folder.path} is missing {listing(lost)}: the checkpoint has "
            f"{counted(degree, 'rank')}{'' if stated else ' or more'}. Download or copy what is "
            "missing."
        )
    if max(found) >= degree:
        stale = listing(file_name(rank) for rank in sorted(found) if rank >= degree)
        raise CheckpointError(
            f"{folder.path} was saved by {counted(degree, 'rank')}, but also holds {stale}. "
            "If that is left from another run, move it away."
        )
    return degree


def nearest(found: Collection[int], query: Query) -> int:
    """The shard to read settings from."""
    index = query.probe_shard % (max(found) + 1)
    return index if index in found else min(found)


def positive(value: object) -> int | None:
    """A count from a config, which other tools may have saved again as 8.0 or "8"."""
    if isinstance(value, (float, str)) and re.fullmatch(r"[0-9]{1,18}(\.0)?", str(value)):
        value = int(float(value))
    return value if type(value) is int and value > 0 else None


def matrix_shape(tensors: Mapping[str, Expression], *endings: str) -> Shape | None:
    """The shape of the first matrix whose name has one of these endings."""
    shapes = (tensor.shape for name, tensor in tensors.items() if name.endswith(endings))
    return next((shape for shape in shapes if len(shape) == 2 and 0 not in shape), None)


def size_ratio(first: Shape | None, second: Shape | None) -> float | None:
    """Of two layers' elements. It survives int4, which narrows both by the same factor."""
    return prod(first) / prod(second) if first and second else None


def is_gated(tensors: Mapping[str, Expression], up: str, down: str) -> bool:
    """Whether the MLP's first layer holds both branches of a GLU."""
    return size_ratio(matrix_shape(tensors, up), matrix_shape(tensors, down)) == 2


def layer_shape(tensors: Mapping[str, Expression], name: str, *neighbours: str) -> Shape | None:
    """The weight's shape in the layer of `name`, or in the first neighbour that exists."""
    layer = name.rpartition(".")[0]
    layers = [f"{layer.rpartition('.')[0]}.{other}" for other in neighbours] or [layer]
    weights = (tensors.get(f"{each}.weight") for each in layers)
    return next((w.shape for w in weights if w and len(w.shape) == 2 and 0 not in w.shape), None)


def ratio_to(tensors: Mapping[str, Expression], name: str, *neighbours: str) -> float | None:
    return size_ratio(layer_shape(tensors, name), layer_shape(tensors, name, *neighbours))


def by_gating(
    tensors: Mapping[str, Expression], *down: str, gated: Rule = GLU, plain: Rule = ROWS
) -> Callable[[str], Rule]:
    """For an MLP's first layer, which holds both branches of a GLU if it is twice the second."""
    return lambda name: gated if ratio_to(tensors, name, *down) == 2 else plain


def by_heads(heads: object, source: str, parts: tuple[int, ...] = (1,)) -> Rule:
    count = positive(heads)
    if count is None:
        return Unsettled(f"no {source} gives the number of attention heads")
    return HeadSplit(0, parts, count)


def unite(name: str, shards: Iterable[Shard]) -> Shard:
    """One rank's weights from several files. The first has the settings."""
    shards = list(shards)
    tensors: dict[str, Expression] = {}
    passed_over: dict[str, int] = {}
    for shard in shards:
        twice = [key for key in shard.tensors if key in tensors]
        if twice:
            raise CheckpointError(
                f"{name}: several files hold {listing(twice)}, and nothing tells which one counts. "
                "Move away any file that is left from another checkpoint."
            )
        tensors.update(shard.tensors)
        for place, count in shard.passed_over.items():
            passed_over[place] = passed_over.get(place, 0) + count
    files = [file for shard in shards for file in shard.files]
    roots = [root for shard in shards for root in shard.roots]
    return Shard(tensors, files, shards[0].key, shards[0].others, passed_over, roots)
