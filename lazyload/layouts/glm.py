"""GLM-130B, which shares its names with other SwissArmyTransformer models but not its rules."""

from __future__ import annotations

from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.core.manifest import Source, Stored
from lazyload.layouts.base import by_gating, is_gated, matrix_shape, positive, size_ratio
from lazyload.rules import HeadSplit, Replicate, RuleTable, Split
from lazyload.storage.reader import Reader

FAMILY = "GLM-130B"
HEADS_BY_HIDDEN_SIZE = {12288: 96}
MAX_ROTARY_BYTES = 1 << 16
_ONE = {"float16": b"\x00\x3c", "bfloat16": b"\x80\x3f", "float32": b"\x00\x00\x80\x3f"}

RULES: RuleTable = {
    "*layernorm.weight": Replicate(),
    "*layernorm.bias": Replicate(),
    "*rotary_emb.inv_freq": Replicate(),
    "*.word_embeddings.weight": Split(0),
    "*.attention.dense.weight": Split(1),
    "*.attention.dense.bias": Replicate(),
    "*.mlp.dense_4h_to_h.weight": Split(1),
    "*.mlp.dense_4h_to_h.bias": Replicate(),
}


def recognises(tensors: Mapping[str, Expression], config: Mapping[str, Any]) -> bool:
    qkv = matrix_shape(tensors, "transformer.layers.0.attention.query_key_value.weight")
    dense = qkv and matrix_shape(tensors, "transformer.layers.0.attention.dense.weight")
    return (
        size_ratio(qkv, dense) == 3
        and config.get("model_class", "GLM130B") == "GLM130B"
        and not config.get("num_multi_query_heads")
        and not any("position_embeddings" in name for name in tensors)
        and is_gated(tensors, ".mlp.dense_h_to_4h.weight", ".mlp.dense_4h_to_h.weight")
    )


def _widths(tensors: Mapping[str, Expression]) -> tuple[int, int]:
    """The hidden size, and one shard's share of it. Rows tell, since int4 packs columns."""
    qkv = matrix_shape(tensors, ".attention.query_key_value.weight")
    dense = matrix_shape(tensors, ".attention.dense.weight")
    return (dense[0], qkv[0] // 3) if qkv and dense else (0, 0)


def saved_degree(tensors: Mapping[str, Expression]) -> int | None:
    hidden, share = _widths(tensors)
    return hidden // share if share and hidden % share == 0 else None


def rules(tensors: Mapping[str, Expression], config: Mapping[str, Any]) -> RuleTable:
    hidden, share = _widths(tensors)
    heads = positive(config.get("num_attention_heads")) or HEADS_BY_HIDDEN_SIZE.get(hidden)
    if not heads:
        head_size = _head_size(tensors)
        heads = hidden // head_size if head_size and share % head_size == 0 else max(hidden, 1)
    return {
        "*.attention.query_key_value.*": HeadSplit(0, heads=heads),
        "*.mlp.dense_h_to_4h.*": by_gating(tensors, "dense_4h_to_h"),
        **RULES,
    }


def _head_size(tensors: Mapping[str, Expression]) -> int | None:
    """From the rotary table, which has half a head's entries and starts at 1.

    GLM's converter repeats the table when it merges, so its length alone does not tell.
    """
    table = next((t for name, t in tensors.items() if name.endswith("rotary_emb.inv_freq")), None)
    if not isinstance(table, Stored) or table.byte_strides or table.nbytes > MAX_ROTARY_BYTES:
        return None
    source, width = table.record.source, table.dtype.itemsize
    if not isinstance(source, Source):
        return None
    with Reader(source) as reader:
        data = reader.read_at(table.record.offset + table.offset_bytes, table.nbytes)
    if not data or data[:width] != _ONE.get(table.dtype.name):
        return None
    return 2 * (data + data).find(data, width) // width
