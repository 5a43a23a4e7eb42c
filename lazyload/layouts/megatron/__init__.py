"""Megatron-LM's `torch` format: iter_N/mp_rank_TT[_PPP]/model_optim_rng.pt."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes
from lazyload.formats.payload import Shard, select
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree import as_mapping
from lazyload.layouts.base import (
    GLM_LINEAR,
    GLU,
    Layout,
    Query,
    by_gating,
    by_heads,
    count_ranks,
    layer_shape,
    nearest,
    positive,
    size_ratio,
    unite,
)
from lazyload.rules import HeadSplit, Replicate, Rule, RuleTable, Split, Unsettled
from lazyload.storage.base import Folder

TRACKER = "latest_checkpointed_iteration.txt"
LAYER = re.compile(r"((?:.*?\.)??layers\.)(\d{1,9})(\..*)", re.DOTALL)
_PREDICTION, _EMBEDDING = re.compile(r"(^|\.)mtp\."), re.compile(r"(^|\.)embedding\.")
_MLP_NAMES = (("dense_h_to_4h", "dense_4h_to_h"), ("linear_fc1", "linear_fc2"))
# The settings that interleave a GLU's branches in blocks of rows, and the layers that they affect.
_INTERLEAVED = {
    "moe_mlp_glu_interleave_size": "*.mlp.experts.*linear_fc1.[wb]*",
    "moe_shared_expert_glu_interleave_size": "*.mlp.shared_experts.linear_fc1.*",
    "use_grouped_gemm_for_dense_mlp": "*.mlp.linear_fc1.*",
}
_ROW_PARALLEL = (
    "attention.dense",
    "attention.linear_proj",
    ".mlp.dense_4h_to_h",
    ".mlp.linear_fc2",
    ".mlp.shared_experts.linear_fc2",
)


def iteration_folder(text: str) -> str:
    return f"iter_{int(text):07d}" if re.fullmatch(r"[0-9]{1,18}", text) else text


def args_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """From the config of a framework that is built on Megatron."""
    heads, groups = (positive(config.get(k)) for k in ("num_attention_heads", "num_query_groups"))
    return {
        **config,
        "group_query_attention": groups not in (None, heads),
        "untie_embeddings_and_output_weights": not config.get(
            "share_embeddings_and_output_weights", True
        ),
    }


def detect(folder: Folder, query: Query) -> Layout | None:
    matches = folder.matches(r"mp_rank_(\d{2,5})(?:_(\d{3}))?(_\d{3})?")
    if any(match[3] for match in matches):
        raise _experts(folder)
    found = {(int(match[1]), int(match[2] or 0)): match[0] for match in matches}
    return Megatron(folder, query, found) if found else None


class Megatron(Layout):
    family = "Megatron-LM"
    linear = (*GLM_LINEAR, *(f"*.linear_{name}.weight" for name in ("qkv", "proj", "fc1", "fc2")))

    def __init__(self, folder: Folder, query: Query, found: dict[tuple[int, int], str]) -> None:
        super().__init__(folder, query)
        self.tag, self._found = folder.name, found
        ranks = {rank for rank, _ in found}
        first = min(place for place in found if place[0] == nearest(ranks, query))
        self._args, self._version = self.read_settings(self._open(*first))
        args = self._args
        if (positive(args.get("expert_model_parallel_size")) or 1) > 1:
            raise _experts(folder)

        has_stages = found[first].count("_") >= 3
        self.world_size = count_ranks(
            folder,
            ranks,
            lambda rank: self.folder_name(rank, 0 if has_stages else None),
            args.get("tensor_model_parallel_size"),
            args.get("model_parallel_size"),
        )
        self._stages = positive(args.get("pipeline_model_parallel_size"))
        if not self._stages and has_stages:
            raise CheckpointError(
                f"{folder.path} has no `args`, so nothing tells whether {found[first]} is a "
                "pipeline stage or an expert rank. Its files can be loaded one at a time."
            )
        for rank in ranks:
            stages = {stage for other, stage in found if other == rank}
            count_ranks(folder, stages, partial(self.folder_name, rank), self._stages)

    def read_settings(self, file: TensorFile) -> tuple[Mapping[str, Any], object]:
        """`args`, and the checkpoint's version."""
        payload = as_mapping(file.payload) or {}
        return attributes(payload.get("args")), payload.get("checkpoint_version", 0)

    def folder_name(self, rank: int, stage: int | None) -> str:
        return f"mp_rank_{rank:02d}" + ("" if stage is None else f"_{stage:03d}")

    def file_name(self, folder: Folder) -> str:
        return "model_rng.pt" if folder.has("model_rng.pt") else "model_optim_rng.pt"

    def read_shard(self, index: int) -> Shard:
        stages = [self._chunks(self._open(index, stage)) for stage in range(self._stages or 1)]
        if len({len(chunks) for chunks in stages}) > 1:
            raise CheckpointError(
                f"{self.name}: its stages disagree on the number of model chunks."
            )
        # An interleaved pipeline runs chunk 0 over all stages, then chunk 1.
        ordered = [chunk for chunks in zip(*stages) for chunk in chunks]
        counts: dict[str, int] = {}
        whole = unite(self.name, (self._renumber(chunk, counts, ordered) for chunk in ordered))
        return replace(whole, files=list({id(file): file for file in whole.files}.values()))

    def rule_table(self) -> RuleTable:
        return rules(self.probe.tensors, self._args, self._version, self.world_size, Replicate())

    def _open(self, rank: int, stage: int) -> TensorFile:
        folder = self.folder.subfolder(self._found[rank, stage]) or self.folder
        return self.query.open(folder.file(self.file_name(folder)))

    def _chunks(self, file: TensorFile) -> list[Shard]:
        payload = as_mapping(file.payload) or {}
        keys: list[str | None] = []
        while self.query.key is None and f"model{len(keys)}" in payload:
            keys.append(f"model{len(keys)}")
        chunks = [select(file, key) for key in keys or [self.query.key]]
        return [
            replace(c, passed_over={k: n for k, n in c.passed_over.items() if k not in keys})
            for c in chunks
        ]

    def _copies(self, chunk: Shard, chunks: list[Shard]) -> set[str]:
        """What a later stage holds only because it is tied to the first one's embedding."""
        names = ["word_embeddings_for_head.weight"]
        if len(chunks) > 1 and not self._args.get("untie_embeddings_and_output_weights", True):
            names += ["output_layer.weight", "model.output_layer.weight"]
            names.append("model.word_embeddings.weight")  # NeMo's, before mcore
        if chunk is not chunks[0] and any(map(_PREDICTION.search, chunk.tensors)):
            names += filter(_EMBEDDING.search, chunks[0].tensors)
        return set(names)

    def _renumber(self, chunk: Shard, counts: dict[str, int], chunks: list[Shard]) -> Shard:
        """Gives a chunk's layers their global numbers, and drops copies and non-weights."""
        copies = self._copies(chunk, chunks)
        matches = {name: LAYER.fullmatch(name) for name in chunk.tensors if len(chunks) > 1}
        numbers = {}
        for stack, local in sorted({(m[1], int(m[2])) for m in matches.values() if m}):
            numbers[stack, local] = counts.get(stack, 0)
            counts[stack] = numbers[stack, local] + 1
        tensors = {}
        for name, tensor in chunk.tensors.items():
            if name not in copies and not name.endswith("_extra_state"):
                m = matches.get(name)
                tensors[f"{m[1]}{numbers[m[1], int(m[2])]}{m[3]}" if m else name] = tensor
        return replace(chunk, tensors=tensors, roots=())


def rules(
    tensors: Mapping[str, Expression],
    args: Mapping[str, Any],
    version: object,
    degree: int,
    shared: Rule,
    is_merged: bool = False,
) -> RuleTable:
    """`shared` is the rule for the norms and the row-parallel biases.

    `is_merged` says that the tensors of `degree` ranks were joined as they were saved.
    """
    has_towers = any("language_model." in name for name in tensors)

    def qkv(name: str) -> Rule:
        output = layer_shape(tensors, name, "dense", "linear_proj")
        hidden_size = positive(args.get("hidden_size"))
        if (has_towers and "language_model." not in name) or (
            output and hidden_size not in (None, output[0])
        ):  # `args` describes another tower, so only the saved cuts are known to miss every head
            return HeadSplit(0, (1,) if version else (1, 1, 1), degree)
        return _qkv_rule(size_ratio(layer_shape(tensors, name), output), args, version)

    down = [second for _, second in _MLP_NAMES]
    firsts = tuple(f".mlp.{first}.weight" for first, _ in _MLP_NAMES)
    up = by_gating(tensors, *down)
    if args.get("swiglu") and not any(up(n) == GLU for n in tensors if n.endswith(firsts)):
        unsettled = Unsettled("`args` says swiglu, but the MLP's shapes do not")
        up = by_gating(tensors, *down, plain=unsettled)
    interleaved = {
        pattern: _interleaved(setting, is_merged and degree > 1)
        for setting, pattern in _INTERLEAVED.items()
        if args.get(setting)
    }
    table: RuleTable = {
        "*layernorm.*": shared,
        "*_norm.*": shared,
        "*word_embeddings.norm.*": shared,
        "*.layer_norm_weight": shared,
        "*.layer_norm_bias": shared,
        "*position_embeddings.weight": Replicate(),
        "*tokentype_embeddings.weight": Replicate(),
        "*rotary*.inv_freq": Replicate(),
        "*word_embeddings.weight": Split(0),
        "*output_layer.weight": Split(0),
        "*attention.query_key_value.*": qkv,
        "*.self_attention.linear_qkv.*": qkv,
        "*.mlp.dense_h_to_4h.*": up,
        "*.mlp.linear_fc1.*": up,
        "*.mlp.dense_h_to_4h_2.*": Split(0),  # NeMo's second branch of a GLU
        "*mtp.layers.*.[eh]norm.*": shared,
        "*mtp.layers.*.eh_proj.weight": Split(0),
        "*.mlp.router.*": Replicate(),
        "*.mlp.router.expert_bias": Replicate(),
        "*.mlp.shared_experts.gate_weight": Replicate(),
        "*.mlp.shared_experts.linear_fc1.*": up,
        "*.mlp.experts.*linear_fc1.[wb]*": partial(_expert_rule, tensors, args),
        "*.mlp.experts.*linear_fc2.[wb]*": partial(_expert_rule, tensors, args),
        **{f"*{layer}.weight": Split(1) for layer in _ROW_PARALLEL},
        **{f"*{layer}.bias": shared for layer in _ROW_PARALLEL},
    }
    return {**table, **interleaved}


def _interleaved(setting: str, is_scrambled: bool) -> Rule:
    """A merge as of two halves reorders interleaved rows, and only the same cut undoes that."""
    advice = (
        "parts [1, 1] gives the saved degree's ranks, and no rule gives another degree's"
        if is_scrambled
        else "its rule is axis 0 with no parts"
    )
    return Unsettled(
        f"`args` has {setting}, and does not tell how linear_fc1's GLU was saved. Megatron-Bridge "
        "saves two halves, whose rule is axis 0 with parts [1, 1]. Megatron-LM interleaves them: "
        f"then {advice}"
    )


def _qkv_rule(ratio: float | None, args: Mapping[str, Any], version: object) -> Rule:
    """`ratio` is of the layer's size to that of the attention's output layer."""
    heads, groups = (positive(args.get(k)) for k in ("num_attention_heads", "num_query_groups"))
    if not args.get("group_query_attention"):
        if ratio not in (None, 3):
            return Unsettled("query_key_value is grouped, and `args` lacks group_query_attention")
        return by_heads(heads, "`args`", (1,) if version else (1, 1, 1))  # blocks of Q, K and V
    if not version:
        return Unsettled("checkpoint_version is missing, and the order of query_key_value with it")
    if heads and groups and ratio and not args.get("attention_output_gate"):
        groups = gcd(groups, round((ratio - 1) * heads / 2))  # this layer may have fewer
    return by_heads(groups, "`args`")


def _expert_rule(
    tensors: Mapping[str, Expression], args: Mapping[str, Any], name: str
) -> Rule | None:
    """Grouped experts have their number after `weight` or `bias`."""
    match = re.fullmatch(r"(.*linear_fc)([12])\.(weight|bias)(\d*)", name, re.DOTALL)
    if not match:
        return None
    if args.get("expert_tensor_parallel_size") not in (
        None,
        args.get("tensor_model_parallel_size"),
    ):
        return Unsettled("the experts have a tensor-parallel degree of their own")
    up, down = (tensors.get(f"{match[1]}{layer}.weight{match[4]}") for layer in "12")
    if any(weight and len(weight.shape) != 2 for weight in (up, down)):
        return Unsettled("the experts are stacked in one tensor")
    if match[2] == "2":
        return Split(1) if match[3] == "weight" else Replicate()
    return GLU if up and down and size_ratio(up.shape, down.shape) == 2 else Split(0)


def _experts(folder: Folder) -> CheckpointError:
    return CheckpointError(
        f"{folder.path} was saved with expert parallelism, which lazyload does not support. Its "
        "files can be loaded one at a time."
    )
