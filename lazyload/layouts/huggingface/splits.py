"""How the models of transformers are split: by heads, and by the MLP's inner width.

Names decide that for separate projections. The order inside a fused one is known only from the
model's type, since all orders have the same shape.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Callable, Mapping

from lazyload.core.expression import Expression
from lazyload.formats.opaque import attributes
from lazyload.layouts.base import GLU, ROWS, Layout, by_gating, matrix_shape, positive
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.huggingface.attention import GATED_QUERIES, Attention, text_settings
from lazyload.layouts.packing import unpacked
from lazyload.rules import Replicate, Rule, RuleTable, Split, Unsettled

WHOLE, COLUMNS = Replicate(), Split(1)
MAX_EXPERTS = 4096
# What lies beside the language model stays whole, as in transformers' own plans.
_TOWERS = ("vision_tower", "vision_model", "visual", "audio_tower", "multi_modal_projector")
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
_OUTER_NORM = re.compile(
    r"((.*\.)?(layers|h|blocks)\.\d+\.|(?!.*\.\d+\.)(.*\.)?)(\w*norm\w*|ln_\w+)\.(weight|bias)"
)


def rules(layout: Layout) -> RuleTable:
    tensors, config = unpacked(layout.probe.tensors), text_settings(layout.settings(HF_CONFIG))
    attention = Attention(tensors, config, layout.config_file(HF_CONFIG) is not None)
    model_type = config.get("model_type")
    own = _OWN_RULES.get(model_type) if type(model_type) is str else None
    is_usual = matrix_shape(tensors, ".self_attn.q_proj.weight", ".self_attn.q_b_proj.weight")
    if not (own or is_usual):
        what = f"a model of the type {model_type!r:.100}" if model_type else "this model"
        lacks = "" if attention.has_config else f" without {HF_CONFIG}"
        return {"*": Unsettled(f"lazyload does not know how to split {what}{lacks}")}
    if not attention.is_described():
        return {"*": Unsettled(f"the heads in {HF_CONFIG} do not match q_proj and k_proj")}
    # Unlike a final .*, this pattern takes any name.
    first = {f"{start}{tower}.*[!.]": WHOLE for tower in _TOWERS for start in ("", "*.")}
    table: dict[str, Any] = {**first, **(own(attention) if own else {})}
    for pattern, rule in {**_attention(attention), **_mlp(tensors), **_outside()}.items():
        table.setdefault(pattern, rule)
    return table


def _row_parallel(*layers: str, axis: int = 1) -> RuleTable:
    """Their biases are added once, after the ranks' results are summed."""
    return {
        f"*.{layer}.{leaf}": rule
        for layer in layers
        for leaf, rule in (("weight", Split(axis)), ("bias", WHOLE))
    }


def _attention(attention: Attention) -> RuleTable:
    norms = ("[qk]_norm", "[qk]_layernorm", "query_layernorm", "key_layernorm")
    latent = ("q_a_proj", "kv_a_proj_with_mqa", "q_a_layernorm", "kv_a_layernorm")
    return {
        "*.self_attn.[qkv]_proj.*": attention.projection_rule,
        "*.self_attn.q_b_proj.*": attention.head_rule,
        "*.self_attn.kv_b_proj.*": attention.head_rule,
        "*.self_attn.sinks": attention.head_rule,
        **{f"*.self_attn.{layer}.*": WHOLE for layer in latent},
        **{f"*.self_attn.{norm}.*": attention.norm_rule for norm in norms},
        **_row_parallel("self_attn.o_proj", "self_attn.out_proj", "self_attn.dense"),
        "*.self_attn.indexer.*[!.]": WHOLE,  # it picks the tokens that all heads attend to
        "*rotary_emb.inv_freq": WHOLE,
    }


def _mlp(tensors: Mapping[str, Expression]) -> RuleTable:
    fused = Unsettled("the MLP's first layer holds both branches of a GLU, in an unknown order")
    table: dict[str, Any] = {}
    shared = ("shared_expert", "shared_experts", "shared_mlp")
    for block in ("mlp", "feed_forward", "experts.*[0-9]", *shared):
        table.update({f"*.{block}.gate_proj.*": ROWS, f"*.{block}.up_proj.*": ROWS})
        table.update(_row_parallel(f"{block}.down_proj"))
    routers = ("gate", "gate.wg", "router", "router.gate", "router.layer", "shared_expert_gate")
    for block in ("mlp", "feed_forward", "block_sparse_moe"):
        table.update({f"*.{block}.{router}.*": WHOLE for router in routers})
    return {
        **table,
        "*.mlp.fc1.*": by_gating(tensors, "fc2", gated=fused),
        "*.mlp.c_fc.*": by_gating(tensors, "c_proj", gated=fused),
        "*.mlp.dense_h_to_4h.*": by_gating(tensors, "dense_4h_to_h", gated=fused),
        "*.block_sparse_moe.experts.*[0-9].w[13].weight": ROWS,
        **_row_parallel("mlp.fc2", "mlp.c_proj", "mlp.dense_4h_to_h"),
        **_row_parallel("block_sparse_moe.experts.*[0-9].w2"),
        "*.e_score_correction_bias": WHOLE,
        "*.mlp.expert_bias": WHOLE,
        "*.experts.gate_up_proj": partial(_stacked_experts, tensors),
        "*.experts.down_proj": partial(_stacked_experts, tensors),
    }


def _stacked_experts(tensors: Mapping[str, Expression], name: str) -> Rule | None:
    """transformers 5 stacks each expert's gate on its up projection. Other orders are turned."""
    block = name.rpartition(".")[0]
    first, second = (tensors.get(f"{block}.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    if not (first and second and len(second.shape) == 3):
        return None
    experts, hidden_size, inner_size = second.shape
    if first.shape != (experts, 2 * inner_size, hidden_size):
        return Unsettled("the order of the experts' fused gate_up_proj is not known")
    return Split(2) if name.endswith("down_proj") else Split(1, (1, 1))


def _outside() -> RuleTable:
    def norm(name: str) -> Rule | None:
        return WHOLE if _OUTER_NORM.fullmatch(name) else None

    tables = ("embed_tokens", "embed_in", "embed_out", "word_embeddings", "wte", "lm_head")
    return {
        **{f"*{table}.*": ROWS for table in tables},
        **{f"*{table}.weight": WHOLE for table in ("embed_positions", "wpe")},
        **{f"*.{name}_layernorm.*": WHOLE for name in _NORMS},
        "*.layer_scalar": WHOLE,
        "*norm*": norm,
        "*ln_*": norm,
    }


def _masks(block: str) -> RuleTable:
    """Older files hold the causal mask."""
    return {f"*.{block}.bias": WHOLE, f"*.{block}.masked_bias": WHOLE}


def _phi3(attention: Attention) -> RuleTable:
    return {"*.self_attn.qkv_proj.*": attention.blocks_rule, "*.mlp.gate_up_proj.*": GLU}


def _head_by_head(attention: Attention) -> RuleTable:
    return {
        "*.query_key_value.*": attention.head_rule,
        **_row_parallel("attention.dense", "self_attention.dense"),
        **_masks("attention"),
    }


def _falcon(attention: Attention) -> RuleTable:
    return {"*.query_key_value.*": attention.groups_rule, **_row_parallel("self_attention.dense")}


def _gpt2(attention: Attention) -> RuleTable:
    """Its layers are stored transposed. Its vocabulary of 50,257 divides by no usual degree."""
    return {
        "*.attn.c_attn.*": partial(attention.head_rule, axis=-1, blocks=3),
        "*.mlp.c_fc.weight": COLUMNS,
        "*.mlp.c_fc.bias": ROWS,
        **_row_parallel("attn.c_proj", "mlp.c_proj", axis=0),
        **_masks("attn"),
        "*wte.*": WHOLE,
        "*lm_head.*": WHOLE,
    }


def _gpt_neo(attention: Attention) -> RuleTable:
    return {
        "*.attn.attention.[qkv]_proj.*": attention.head_rule,
        **_row_parallel("attn.attention.out_proj"),
        **_masks("attn.attention"),
        "*wte.*": WHOLE,
        "*lm_head.*": WHOLE,
    }


def _gptj(attention: Attention) -> RuleTable:
    return {
        "*.attn.[qkv]_proj.*": attention.head_rule,
        "*.mlp.fc_in.*": ROWS,
        **_row_parallel("attn.out_proj", "mlp.fc_out"),
        **_masks("attn"),
    }


def _gpt_bigcode(attention: Attention) -> RuleTable:
    return {"*.attn.c_attn.*": attention.groups_rule, **_row_parallel("attn.c_proj")}


def _opt(attention: Attention) -> RuleTable:
    projections = dict.fromkeys(("*project_in.weight", "*project_out.weight"), WHOLE)
    return {"*.fc1.*": ROWS, **_row_parallel("fc2"), **projections}


def _mpt(attention: Attention) -> RuleTable:
    return {
        "*.attn.Wqkv.*": attention.blocks_rule,
        "*.ffn.up_proj.*": ROWS,
        **_row_parallel("attn.out_proj", "ffn.down_proj"),
    }


def _dbrx(attention: Attention) -> RuleTable:
    """Each matrix holds all the experts, one below the other."""
    experts = positive(attributes(attention.config.get("ffn_config")).get("moe_num_experts"))
    rule: Rule = Unsettled(f"{HF_CONFIG} gives no moe_num_experts")
    if experts and experts <= MAX_EXPERTS:
        rule = Split(0, (1,) * experts)
    return {
        **_mpt(attention),
        "*.ffn.experts.mlp.[wv][12]": rule,
        "*.ffn.router.layer.*": WHOLE,
        "*.norm_attn_norm.norm_[12].*": WHOLE,
    }


def _granite_moe(attention: Attention) -> RuleTable:
    return {
        "*.block_sparse_moe.input_linear.weight": Split(1, (1, 1)),
        "*.block_sparse_moe.output_linear.weight": Split(2),
        "*.shared_mlp.input_linear.weight": GLU,
        "*.shared_mlp.output_linear.weight": COLUMNS,
    }


def _turned_experts(attention: Attention) -> RuleTable:
    """As [expert, in, out], with the gate's half first."""

    def rule(name: str) -> Rule | None:
        usual = _stacked_experts(attention.tensors, name)
        if not isinstance(usual, Unsettled):
            return usual
        return COLUMNS if name.endswith("down_proj") else Split(2, (1, 1))

    return {"*.experts.gate_up_proj": rule, "*.experts.down_proj": rule}


def _delta_net(attention: Attention) -> RuleTable:
    layers = ("in_proj_*.weight", "conv1d.weight", "A_log", "dt_bias")
    return {
        **{f"*.linear_attn.{layer}": attention.delta_rule for layer in layers},
        "*.linear_attn.norm.weight": WHOLE,
        **_row_parallel("linear_attn.out_proj"),
    }


def _bert(attention: Attention) -> RuleTable:
    """The tables and the task's head stay whole."""
    outside = ("*embeddings.", "*pooler.", "cls.", "lm_head.", "classifier.", "qa_outputs.")
    return {
        **{f"*.attention.self.{x}.*": attention.head_rule for x in ("query", "key", "value")},
        "*.intermediate.dense.*": ROWS,
        **_row_parallel("output.dense"),
        "*.output.LayerNorm.*": WHOLE,
        **{f"{module}*[!.]": WHOLE for module in outside},
    }


def _t5(attention: Attention) -> RuleTable:
    return {
        "*Attention.[qkv].weight": attention.head_rule,
        "*.relative_attention_bias.weight": partial(attention.head_rule, axis=-1),
        "*Attention.o.weight": COLUMNS,
        "*.DenseReluDense.wi*.weight": ROWS,
        "*.DenseReluDense.wo.weight": COLUMNS,
        "*layer_norm.weight": WHOLE,
        "shared.weight": ROWS,
    }


def _gpt_oss(attention: Attention) -> RuleTable:
    """The gate's and the up projection's columns alternate. MXFP4 has [expert, out, block]."""
    return {
        "*.experts.gate_up_proj": Split(2),
        "*.experts.gate_up_proj_bias": COLUMNS,
        "*.experts.down_proj": COLUMNS,
        "*.experts.down_proj_bias": WHOLE,
        **{f"*.experts.gate_up_proj_{leaf}": Split(1) for leaf in ("blocks", "scales")},
        **{f"*.experts.down_proj_{leaf}": Split(2) for leaf in ("blocks", "scales")},
    }


_OWN_RULES: dict[str, Callable[[Attention], RuleTable]] = {
    **dict.fromkeys(("phi3", "glm", "glm4"), _phi3),
    **dict.fromkeys(("gpt_neox", "bloom", "persimmon"), _head_by_head),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _granite_moe),
    **dict.fromkeys(("llama4_text", "qwen3_vl_moe_text"), _turned_experts),
    **dict.fromkeys(GATED_QUERIES, _delta_net),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _bert),
    **dict.fromkeys(("t5", "mt5"), _t5),
    "falcon": _falcon,
    "gpt2": _gpt2,
    "gpt_neo": _gpt_neo,
    "gptj": _gptj,
    "gpt_bigcode": _gpt_bigcode,
    "opt": _opt,
    "mpt": _mpt,
    "dbrx": _dbrx,
    "gpt_oss": _gpt_oss,
}
