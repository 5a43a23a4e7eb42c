"""Megatron's `torch_dist` format: a distributed checkpoint, with like layers in one tensor."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Iterator, Mapping

from lazyload.core.expression import Expression, Piece, join, stored_pieces
from lazyload.core.slicing import concatenate
from lazyload.core.strides import restride, strides_of
from lazyload.core.text import name_tensors
from lazyload.errors import CheckpointError, damaged
from lazyload.formats.opaque import attributes, members
from lazyload.formats.payload import Shard
from lazyload.formats.side_files import read_json, read_yaml
from lazyload.formats.tree import as_mapping
from lazyload.layouts import dcp, megatron
from lazyload.layouts.base import Layout, Query, positive
from lazyload.layouts.megatron.fused import join_parts
from lazyload.rules import Replicate, Rule, RuleTable
from lazyload.storage.base import Folder

COMMON, COMMON_ENTRY, BACKENDS = "common.pt", "common_state/shard_0_1", "metadata.json"
RUN_CONFIG = "run_config.yaml"  # Megatron Bridge saves this instead of `args`
VERSION = 3.0  # this format came after the last change to the order of qkv
_OPTIMIZER = re.compile(r"(?:chained_\d+\.)?optimizer\.")
# Where a name lacks the number of its layer, or of its expert.
_STACK = re.compile(r"(?:(?<![^.])layers|\.experts\.experts)\.(?!\d+\.)")
_EXPERT = re.compile(r"(.*\.experts)\.experts\.(\d+)\.(.*)", re.DOTALL)
# The files have Transformer Engine's names, whichever layers the model was built of.
_LOCAL_NORMS = {
    ".self_attention.linear_qkv.layer_norm_": ".input_layernorm.",
    ".mlp.linear_fc1.layer_norm_": ".pre_mlp_layernorm.",
}


def detect(folder: Folder, query: Query, args: Mapping[str, Any] | None = None) -> Layout | None:
    """`args` are those of a framework that keeps its settings elsewhere."""
    is_distributed = folder.has(dcp.METADATA) or folder.matches(dcp.DATA_FILE)
    has_backends = folder.has(BACKENDS) and (is_distributed or folder.has(COMMON))
    backend = read_json(folder.file(BACKENDS)).get("sharded_backend") if has_backends else None
    if backend not in (None, "torch_dist"):
        raise CheckpointError(
            f"{folder.path} is in Megatron's {backend!r:.40} format, which lazyload does not "
            "support. Have Megatron save it again with --ckpt-format torch_dist."
        )
    if not (backend or (is_distributed and folder.has(COMMON))):
        return None
    return TorchDist(folder, query, args)


class TorchDist(dcp.Distributed):
    family = "Megatron-LM torch_dist"
    linear = megatron.Megatron.linear
    set_aside = (COMMON_ENTRY,)

    def __init__(self, folder: Folder, query: Query, args: Mapping[str, Any] | None) -> None:
        super().__init__(folder, query)
        self.tag, self._given_args = folder.name, args
        self._fused_rules: dict[str, Rule] = {}

    def key_path(self, name: str, saved: Any, is_tensor: bool) -> tuple[Any, ...] | None:
        if name != COMMON_ENTRY and (not is_tensor or name.endswith("_extra_state")):
            return None
        if _OPTIMIZER.match(name):
            return "optimizer", re.sub(r"^optimizer\.", "", name)
        return (name,)

    def read_shard(self, index: int) -> Shard:
        shard = self._with_common(super().read_shard(index))
        args, tensors = self._args(shard), {}
        for stored_name, stored in self._join_halves(shard.tensors).items():
            for numbered, tensor in _unstack(stored_name, stored):
                name = _model_name(numbered, args)
                if name in tensors:
                    raise damaged(self.name, f"it holds {name!r} twice")
                tensors[name] = tensor
        tensors, self._fused_rules, unknown = join_parts(self.name, tensors, args)
        if unknown:
            self.notes.append(
                f"the order of the parts of {name_tensors(unknown)} is not known, so they are "
                "given apart, as stored"
            )
        return replace(shard, tensors=_layer_by_layer(tensors))

    def shard_with_values(self, index: int) -> Shard:
        return self.shard(index)

    def tree(self, index: int) -> Any:
        """The weights under the model's own names, beside the state that is not sharded."""
        return self.shard(index).tree

    def rule_for(self, name: str) -> Rule | None:
        rule = self._fused_rules.get(name) if name in self.probe.tensors else None
        return rule or super().rule_for(name)

    def rule_table(self) -> RuleTable:
        args = self._args(self.probe)
        degree = positive(args.get("tensor_model_parallel_size")) or 1
        return megatron.rules(
            self.probe.tensors, args, VERSION, degree, Replicate(), is_merged=True
        )

    def _with_common(self, shard: Shard) -> Shard:
        """What is not sharded has a file of its own, or in later releases an entry."""
        entry = members(shard.others.get(COMMON_ENTRY))
        if entry:
            return replace(shard, others=as_mapping(next(iter(entry))) or {})
        if self.folder.has(COMMON):
            file = self.query.open(self.folder.file(COMMON))
            others = as_mapping(file.payload) or {}
            return replace(shard, files=[*shard.files, file], others=others)
        if self._given_args is None:
            raise CheckpointError(
                f"{self.name} is missing {COMMON}, whose `args` give the tensors their names. "
                "Download or copy it."
            )
        return shard

    def _args(self, shard: Shard) -> Mapping[str, Any]:
        args = self._given_args or attributes(shard.others.get("args"))
        if args or not self.folder.has(RUN_CONFIG):
            return args
        return megatron.args_of(attributes(read_yaml(self.folder.file(RUN_CONFIG)).get("model")))

    def _join_halves(self, tensors: dict[str, Expression]) -> dict[str, Expression]:
        """With singleton_local_shards, a GLU's gate and the rest are stored apart."""
        joined = {}
        for name, tensor in tensors.items():
            stem, half = name[:-2], name[-2:]
            halves = [tensors[key] for key in (f"{stem}_w", f"{stem}_v") if key in tensors]
            if half not in ("_w", "_v") or len(halves) < 2 or ".linear_fc1." not in name:
                joined[name] = tensor
            elif halves[0][:2] != halves[1][:2] or not tensor.shape:
                raise damaged(self.name, f"the two halves of {stem!r} differ")
            elif half == "_w":
                joined[stem] = concatenate(halves, 0)
        return joined


def _model_name(name: str, args: Mapping[str, Any]) -> str:
    is_local = args.get("transformer_impl") == "local"
    for stored, own in _LOCAL_NORMS.items() if is_local else ():
        name = name.replace(stored, own)
    expert = _EXPERT.fullmatch(name)
    if not expert:
        return name
    if args.get("moe_grouped_gemm") and not (is_local or args.get("moe_use_legacy_grouped_gemm")):
        return f"{expert[1]}.{expert[3]}{expert[2]}"
    return f"{expert[1]}.local_experts.{expert[2]}.{expert[3]}"


def _unstack(name: str, tensor: Expression) -> Iterator[tuple[str, Expression]]:
    """Each layer and each expert saved its own chunks, so a stack's chunks are one deep."""
    stack, pieces = _STACK.search(name), list(stored_pieces(tensor))
    if not (stack and pieces and all(view.shape[:1] == (1,) for _, view in pieces)):
        yield name, tensor
        return
    levels: dict[int, list[Piece]] = {}
    for origin, view in pieces:
        flat = restride(view, view.shape[1:], strides_of(view)[1:], 0)
        levels.setdefault(origin[0], []).append(Piece(origin[1:], flat))
    for level, own in sorted(levels.items()):
        numbered = f"{name[: stack.end()]}{level}.{name[stack.end() :]}"
        yield from _unstack(numbered, join(tensor, tensor.shape[1:], own))


def _layer_by_layer(tensors: dict[str, Expression]) -> dict[str, Expression]:
    """In the model's order, which is also that of the bytes."""
    firsts: dict[str, int] = {}

    def position(name: str) -> tuple[int, int]:
        layer = megatron.LAYER.fullmatch(name)
        first = firsts.setdefault(layer[1] if layer else name, len(firsts))
        return first, int(layer[2]) if layer else 0

    return {name: tensors[name] for name in sorted(tensors, key=position)}
