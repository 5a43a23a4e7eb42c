"""SwissArmyTransformer's models other than GLM-130B."""

from __future__ import annotations

from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.layouts.base import GLM_LINEAR, by_gating, by_heads, matrix_shape, positive, ratio_to
from lazyload.rules import Replicate, Rule, RuleTable, Split, Unsettled

FAMILY = "SwissArmyTransformer"
LINEAR = (
    *GLM_LINEAR,
    "*.dense_h_to_4h_gate.weight",
    "*.cross_attention.query.weight",
    "*.cross_attention.key_value.weight",
)
MIN_SPLIT_VOCABULARY = 1000
CONFIG = "model_config.json"
FIRST_ATTENTION = "transformer.layers.0.attention"


def recognises(tensors: Mapping[str, Expression]) -> bool:
    """Old Megatron has these names too, under `language_model`."""
    ending = f"{FIRST_ATTENTION}.query_key_value.weight"
    return any(name.endswith(ending) and "language_model." not in name for name in tensors)


def rules(tensors: Mapping[str, Expression], config: Mapping[str, Any]) -> RuleTable:
    heads = positive(config.get("num_attention_heads"))
    kv_heads = positive(config.get("num_multi_query_heads")) or heads
    cross_heads = positive(config.get("cross_num_multi_query_heads")) or heads
    vocabulary = positive(config.get("vocab_size"))

    def qkv(name: str) -> Rule:
        if not (heads and kv_heads):
            return by_heads(None, CONFIG)
        if ratio_to(tensors, name, "dense") not in (None, (heads + 2 * kv_heads) / heads):
            return Unsettled(f"the heads in {CONFIG} do not match the shape of query_key_value")
        return by_heads(kv_heads, CONFIG, (heads, kv_heads, kv_heads))

    fused = Unsettled("a mixin fused a GLU into dense_h_to_4h, in an order that only it knows")
    up = by_gating(tensors, "dense_4h_to_h", gated=fused)
    embedding: Rule = Unsettled(f"the vocabulary's size is not known without {CONFIG}")
    if vocabulary:
        shape = matrix_shape(tensors, "transformer.word_embeddings.weight")
        # Older versions split small vocabularies too, which the shard's rows then show.
        whole = vocabulary < MIN_SPLIT_VOCABULARY and bool(shape and shape[0] == vocabulary)
        embedding = Replicate() if whole else Split(0)
    # The config describes the top-level transformer only; others, and mixins, get no rule.
    layer = "transformer.layers.*"
    return {
        "transformer.*layernorm.weight": Replicate(),
        "transformer.*layernorm.bias": Replicate(),
        "*rotary_emb.inv_freq": Replicate(),
        "transformer.position_embeddings.weight": Replicate(),
        "transformer.word_embeddings.weight": embedding,
        f"{layer}.attention.query_key_value.*": qkv,
        f"{layer}.cross_attention.query.*": by_heads(heads, CONFIG),
        f"{layer}.cross_attention.key_value.*": by_heads(cross_heads, CONFIG, (1, 1)),
        f"{layer}attention.dense.weight": Split(1),
        f"{layer}attention.dense.bias": Replicate(),
        f"{layer}.mlp.dense_h_to_4h.*": up,
        f"{layer}.mlp.dense_h_to_4h_gate.*": Split(0),
        f"{layer}.mlp.dense_4h_to_h.weight": Split(1),
        f"{layer}.mlp.dense_4h_to_h.bias": Replicate(),
    }
