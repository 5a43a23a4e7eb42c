"""The attention heads of a transformers model, which may differ from layer to layer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import gcd
from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.core.manifest import Shape
from lazyload.formats.opaque import attributes
from lazyload.layouts.base import layer_shape, positive
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.rules import HeadSplit, Replicate, Rule, Unsettled

# Older families have their own words for these settings.
_SPELLINGS = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("kv_n_heads",),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
}
# These gather all heads to normalise them, so that each rank needs the whole norm.
_NORM_OVER_ALL_HEADS = ("olmo2", "olmo3", "olmoe", "flex_olmo", "minimax_m2")
# In these, each head's rows of q_proj are followed by as many for its gate.
GATED_QUERIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_MISMATCH = Unsettled(f"the heads in {HF_CONFIG} do not match every layer's projections")


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the language model, under today's names."""
    settings = {**attributes(config.get("attn_config")), **config}
    settings.update(attributes(config.get("text_config")))
    for name, others in _SPELLINGS.items():
        settings[name] = next(filter(None, map(settings.get, (name, *others))), None)
    return settings


@dataclass(frozen=True)
class Attention:
    tensors: Mapping[str, Expression]
    config: Mapping[str, Any]  # from `text_settings`
    has_config: bool

    def is_described(self) -> bool:
        """Whether the config's heads fit some layer, if it gives any."""
        keys = [name for name in self.tensors if name.endswith(".k_proj.weight")]
        return not keys or any(map(self._fits, keys))

    def projection_rule(self, name: str) -> Rule:
        settings, shape = self._settings(name), layer_shape(self.tensors, name)
        if not positive(settings.get("num_attention_heads")):
            return self._unknown()
        if layer_shape(self.tensors, name, "kv_b_proj"):  # where head_dim is only the rotary part
            return self.head_rule(name)
        if ".q_proj." in name and self.config.get("model_type") in GATED_QUERIES:
            return self.head_rule(name)
        head_size = self._head_size(name)
        if not (shape and head_size) or shape[0] % head_size:
            return _MISMATCH
        return HeadSplit(0, heads=shape[0] // head_size)

    def head_rule(self, name: str, axis: int = 0, blocks: int = 1) -> Rule:
        """For a tensor that runs head by head, `blocks` times over."""
        heads, shape = self._heads(name)[0], self.tensors[name].shape
        if not heads:
            return self._unknown()
        if not shape or shape[axis] % (heads * blocks):
            return _MISMATCH
        return HeadSplit(axis % len(shape), (1,) * blocks, heads)

    def blocks_rule(self, name: str) -> Rule:
        """For all the queries, then all the keys, then all the values."""
        heads, kv_heads = self._heads(name)
        fault = self._check_fused(name, heads, kv_heads)
        return fault or HeadSplit(0, (heads, kv_heads, kv_heads), kv_heads)

    def groups_rule(self, name: str) -> Rule:
        """For each group's queries, key and value in turn, as in Falcon and GPTBigCode."""
        heads, kv_heads = self._heads(name)
        if self.config.get("new_decoder_architecture"):
            kv_heads = positive(self.config.get("num_kv_heads")) or heads
        else:
            kv_heads = 1 if self.config.get("multi_query", True) else heads
        return self._check_fused(name, heads, kv_heads) or HeadSplit(0, heads=kv_heads)

    def delta_rule(self, name: str) -> Rule:
        """For a gated delta net, whose convolution runs over queries, keys and values."""
        keys, values = (
            (positive(self.config.get(f"linear_num_{kind}_heads")) or 0)
            * (positive(self.config.get(f"linear_{kind}_head_dim")) or 0)
            for kind in ("key", "value")
        )
        heads = positive(self.config.get("linear_num_key_heads"))
        if not (heads and keys and values):
            return Unsettled(f"{HF_CONFIG} does not give the heads of linear_attn")
        if not name.endswith((".in_proj_qkv.weight", ".conv1d.weight")):
            return HeadSplit(0, heads=heads)
        fits = self.tensors[name].shape[:1] == (2 * keys + values,)
        return HeadSplit(0, (keys, keys, values), heads) if fits else _MISMATCH

    def norm_rule(self, name: str) -> Rule | None:
        """A norm over one head is shared by all, and one for each head goes with its head."""
        heads, kv_heads = self._heads(name)
        query = self._query(name) or layer_shape(self.tensors, name, "dense")
        shape = self.tensors[name].shape
        if not (query and heads):
            return None
        is_one_head = shape == (query[0] // heads,)
        if is_one_head or self.config.get("model_type") in _NORM_OVER_ALL_HEADS:
            return Replicate()
        is_per_head = shape in ((heads, query[0] // heads), (kv_heads, query[0] // heads))
        return HeadSplit(0, heads=shape[0]) if is_per_head else None

    def _query(self, name: str) -> Shape | None:
        shape = layer_shape(self.tensors, name, "q_proj")
        is_gated = self.config.get("model_type") in GATED_QUERIES
        return (shape[0] // 2 or 1, shape[1]) if shape and is_gated else shape

    def _unknown(self) -> Unsettled:
        if self.has_config:
            return Unsettled(f"{HF_CONFIG} gives no num_attention_heads")
        return Unsettled(f"the number of attention heads is not known without {HF_CONFIG}")

    def _heads(self, name: str) -> tuple[int, int]:
        """Those of the queries, and those of the keys. 0 if they are not known."""
        settings = self._settings(name)
        heads = positive(settings.get("num_attention_heads")) or 0
        return heads, positive(settings.get("num_key_value_heads")) or heads

    def _check_fused(self, name: str, heads: int, kv_heads: int) -> Unsettled | None:
        """The output layer has a column for each query row."""
        if not heads:
            return self._unknown()
        own = layer_shape(self.tensors, name)
        output = layer_shape(self.tensors, name, "o_proj", "out_proj", "dense", "c_proj")
        fits = own and output and own[0] * heads == output[1] * (heads + 2 * kv_heads)
        return None if fits else _MISMATCH

    def _head_size(self, name: str) -> int | None:
        """Where the config and the query's rows disagree, a size that keeps both kinds whole."""
        settings, query = self._settings(name), self._query(name)
        hidden_size = positive(settings.get("hidden_size"))
        if not query or hidden_size not in (None, query[1]):  # another tower's
            return None
        derived, rest = divmod(query[0], positive(settings.get("num_attention_heads")) or 1)
        stated = positive(settings.get("head_dim"))
        if rest or not stated:
            return stated if rest else derived
        return stated * derived // gcd(stated, derived)

    def _fits(self, name: str) -> bool:
        heads, kv_heads = self._heads(name)
        query, key = self._query(name), layer_shape(self.tensors, name)
        return not (heads and query and key) or query[0] * kv_heads == key[0] * heads

    def _settings(self, name: str) -> Mapping[str, Any]:
        number = re.search(r"layers\.(\d+)\.", name)
        own = attributes(self.config.get("per_layer_config")).get(number[1]) if number else None
        return {**self.config, **own} if isinstance(own, dict) else self.config
