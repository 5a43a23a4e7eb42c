"""DeepSpeed's pipeline engine, as GPT-NeoX and BLOOM use it: one file per layer and rank."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Mapping

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Source
from lazyload.core.text import listing
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes
from lazyload.formats.payload import Shard, select
from lazyload.formats.tree import as_mapping
from lazyload.layouts import deepspeed, megatron, neox_settings
from lazyload.layouts.base import (
    GLM_LINEAR,
    Layout,
    Query,
    by_gating,
    by_heads,
    count_ranks,
    matrix_shape,
    positive,
    ratio_to,
    unite,
)
from lazyload.rules import HeadSplit, Mean, Replicate, Rule, RuleTable, Split, Sum, Unsettled
from lazyload.storage.base import Folder

LAYER_FILE = r"layer_(\d{1,6})(?:-model_(\d{1,5}))?-model_states\.pt"
NEOX, BLOOM = "GPT-NeoX", "BLOOM"
# Where the embedding and the first block are, and how far the final norm is past the blocks' count.
POSITIONS = {NEOX: (0, 2, 3), BLOOM: (1, 3, 4)}
# NeoX records no version of its own. DeepSpeed 0.16 came out after its change of 13 November 2024.
FIRST_DEEPSPEED_AFTER_BLOCKS = (0, 16)
GROUPED_ORDER = (
    "its grouped query_key_value is taken as blocks of q, k and v, as GPT-NeoX has stored it since "
    "November 2024. From February to November 2024 the order was group by group, and the shapes "
    "can't tell which. For a run of that time, pass rules={'*.query_key_value.*': Split(0)}, or "
    'in a --rules file {"*.query_key_value.*": {"axis": 0}}.'
)


def layer_file(layer: int, rank: int) -> str:
    return f"layer_{layer:02d}-model_{rank:02d}-model_states.pt"


def detect(folder: Folder, query: Query) -> Layout | None:
    found = {(int(m[1]), int(m[2] or 0)): m[0] for m in folder.matches(LAYER_FILE)}
    return Pipeline(folder, query, found) if found else None


class Pipeline(Layout):
    family = "DeepSpeed pipeline"
    linear = (*GLM_LINEAR, "*.mlp.linear[12].weight", "*.mlp.w[123].weight")

    def __init__(self, folder: Folder, query: Query, found: dict[tuple[int, int], str]) -> None:
        super().__init__(folder, query)
        self.tag, self._found = folder.name, found
        self._layers = sorted({layer for layer, _ in found})
        state_files = folder.matches(deepspeed.RANK_FILE)
        payload = query.open(folder.file(state_files[0][0])).payload if state_files else None
        self._run_state = as_mapping(payload) or {}
        self._args = args = attributes(self._run_state.get("args"))

        self.world_size = max(rank for _, rank in found) + 1
        self._check_ranks(
            attributes(self._run_state.get("checkpoint_parallel_dimensions")).get("tp_degree"),
            args.get("tensor_model_parallel_size"),
            args.get("model_parallel_size"),
        )
        tensors = self.probe.tensors
        if "tensor_model_parallel_size" in args or matrix_shape(
            tensors, "self_attention.dense.weight"
        ):
            self.family = BLOOM
        elif matrix_shape(tensors, ".attention.query_key_value.weight"):
            self.family = NEOX
        dense = matrix_shape(tensors, "attention.dense.weight")
        if dense and not args and dense[0] % dense[1] == 0:
            self._check_ranks(dense[0] // dense[1])
        self._check_layers()

    def read_shard(self, index: int) -> Shard:
        shards, names = [], [self._found[layer, index] for layer in self._layers]
        for layer, file in zip(self._layers, self.query.open_all(self.folder, names)):
            shard = select(file, self.query.key or "", may_be_empty=True)
            tensors = {f"{layer}.{name}": tensor for name, tensor in shard.tensors.items()}
            shards.append(replace(shard, tensors=tensors, roots=()))
        whole = unite(self.name, shards)
        if not whole.tensors:
            raise CheckpointError(f"{self.name} holds no tensors in its layer files.")
        return replace(whole, others=self._run_state)

    def rule_table(self) -> RuleTable:
        if self.family != BLOOM:
            return self._neox_rules() if self.family == NEOX else {}
        if not self._args:
            return {"*": Unsettled("the mp_rank files, which hold the model's `args`, are missing")}
        version = self._run_state.get("checkpoint_version", 0)
        # BLOOM's replicas drifted apart in training, and its own converter averages them.
        table = megatron.rules(self.probe.tensors, self._args, version, self.world_size, Mean())
        return {**table, **{f"{layer}.*": Mean() for layer in self._final_norms()}}

    def rule_warnings(self) -> dict[str, list[str]]:
        version = re.findall(r"\d{1,9}", str(self._run_state.get("ds_version"))[:50])
        if self.family != NEOX or tuple(map(int, version[:2])) >= FIRST_DEEPSPEED_AFTER_BLOCKS:
            return {}
        rules = {name: self.rule_for(name) for name in self.probe.tensors}
        return {
            GROUPED_ORDER: [
                name
                for name, rule in rules.items()
                if isinstance(rule, HeadSplit) and len(rule.parts) == 3
            ]
        }

    def correct_configs(
        self, files: Mapping[str, Source], world_size: int, dtype: DType | None
    ) -> dict[str, Source | bytes]:
        corrected = super().correct_configs(files, world_size, dtype)
        if self._settings:
            corrected[neox_settings.FILE_NAME] = neox_settings.write(self._settings, world_size)
        return corrected

    @cached_property
    def _settings(self) -> dict[str, Any]:
        configs = self.folder.subfolder("configs")
        if not configs:
            return {}
        return neox_settings.read(configs.file(m[0]) for m in configs.matches(r"[^.].*\.ya?ml"))

    def _final_norms(self) -> list[int]:
        tensors = self.probe.tensors
        bare = ((layer, tensors.get(f"{layer}.weight")) for layer in self._layers)
        return [layer for layer, tensor in bare if tensor and len(tensor.shape) == 1]

    def _check_ranks(self, *recorded: object) -> None:
        degree = next(filter(None, map(positive, recorded)), self.world_size)
        for layer in self._layers:
            ranks = {rank for other, rank in self._found if other == layer}
            count_ranks(self.folder, ranks, partial(layer_file, layer), degree)

    def _check_layers(self) -> None:
        """Functions leave gaps in the numbers, so only a known order shows a lost layer."""
        if self.family not in POSITIONS:
            return
        embedding, first, past_count = POSITIONS[self.family]
        blocks = {int(n.split(".")[0]) for n in self.probe.tensors if n.endswith("dense.weight")}
        count = positive(self._args.get("num_layers")) or max(blocks, default=0) + 1 - first
        expected = [embedding, *range(first, first + min(count, 10**6)), count + past_count]
        if self.family == NEOX:
            with suppress(CheckpointError):  # a plain load does not depend on the settings
                if self._settings.get("no_weight_tying") is True:
                    expected.append(count + past_count + 1)
        lost = sorted(set(expected).difference(self._layers))
        # A fork with another order has files in the gaps, and is taken as it is.
        if lost and set(self._layers) <= {*expected, count + past_count + 1}:
            raise CheckpointError(
                f"{self.name} is missing {listing(layer_file(layer, 0) for layer in lost)}, and "
                "those layers' other ranks. Download or copy what is missing."
            )

    def _neox_rules(self) -> RuleTable:
        tensors, settings = self.probe.tensors, {**self._settings, **self._args}
        heads, kv_heads = (positive(settings.get(f"num_{k}_heads")) for k in ("attention", "kv"))
        dense = matrix_shape(tensors, ".attention.dense.weight")

        def qkv(name: str) -> Rule:
            ratio = ratio_to(tensors, name, "dense")
            if ratio == 3 or not (ratio or kv_heads):
                return by_heads(heads, "configs/*.yml")
            if not (heads and kv_heads):
                return Unsettled("query_key_value is grouped, and no config gives num_kv_heads")
            if ratio and round(ratio * heads) != heads + 2 * kv_heads:
                return Unsettled("num_kv_heads does not match the shape of query_key_value")
            return by_heads(kv_heads, "configs/*.yml", (heads, kv_heads, kv_heads))

        # A run has several configs, and only the model's own can imply the default.
        is_described = self._settings.keys() & {"num_layers", "hidden_size", "num_attention_heads"}
        parallel = settings.get("gpt_j_residual", False if is_described else None)
        bias: Rule = Sum() if parallel else Replicate()  # added before the all-reduce, or after
        if type(parallel) is not bool:
            bias = Unsettled(
                "no configs/*.yml says whether gpt_j_residual is true (these biases are summed) or "
                "false (they are replicated), so put the run's config in that folder"
            )
        up = by_gating(tensors, "dense_4h_to_h", "linear2")
        row_parallel = ("attention.dense", "mlp.dense_4h_to_h", "mlp.linear2", "mlp.w2")
        return {
            "*norm.*": Replicate(),
            "*norm.scale": Replicate(),
            "*rotary_emb.inv_freq": Replicate(),
            "*.position_embeddings.weight": Replicate(),
            "*.word_embeddings.weight": Split(0),
            "*.final_linear.weight": self._output_rule(dense[0] if dense else 0),
            "*.attention.query_key_value.*": qkv,
            "*.mlp.dense_h_to_4h.*": up,
            "*.mlp.linear1.*": up,
            "*.mlp.w[13].weight": Split(0),
            **{f"*.{layer}.weight": Split(1) for layer in row_parallel},
            **{f"*.{layer}.bias": bias for layer in row_parallel},
        }

    def _output_rule(self, hidden_size: int) -> Rule:
        shape = matrix_shape(self.probe.tensors, ".final_linear.weight")
        if shape and self.world_size > 1:
            return Split(1 if shape[1] < hidden_size else 0)
        stated = self._settings.get("output_layer_parallelism")
        if stated in ("column", "row"):
            return Split(0 if stated == "column" else 1)
        return Unsettled(
            "no config gives output_layer_parallelism: column is axis 0, and row is axis 1"
        )
