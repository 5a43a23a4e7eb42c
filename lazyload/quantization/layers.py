"""Which matrices of a transformers model are linear layers to quantize, told from their names.

Only names that are known to be an `nn.Linear` are taken. tests/quantization/test_layers.py
holds these tables against the classes of transformers.
"""

from __future__ import annotations

import re
from typing import Collection, Iterator, Mapping

_LINEAR_NAMES = """
q_proj k_proj v_proj o_proj out_proj qkv_proj gate_proj up_proj down_proj gate_up_proj q_a_proj
q_b_proj kv_a_proj_with_mqa kv_b_proj in_proj in_proj_qkv in_proj_z in_proj_qkvz query key value
dense query_key_value dense_h_to_4h dense_4h_to_h fc1 fc2 fc_in fc_out w1 w2 w3 wq wk wv wo wqkv
Wqkv Wi Wo W_pack q k v o wi wi_0 wi_1 q_lin k_lin v_lin out_lin lin1 lin2
"""
LINEAR = frozenset(_LINEAR_NAMES.split())
# GPT-2 gives these names to its Conv1D. The types below give them to linear layers.
_MAYBE_CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")
_WITHOUT_CONV1D = ("gpt_bigcode", "gpt_neo", "starcoder2")
# vLLM joins each of these sets into one layer, in this order.
FUSED_SETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
# As they load these, transformers cuts, joins, permutes or ties linear layers, or renames them so
# that `ignore` can't name them.
_REARRANGED_NAMES = """
axk2 cohere_asr_v2 cosmos3_edge cosmos3_omni d_fine deepseek_v4 dory dots3_note ergo ernie4_5_vl_moe
gradium_phonon_tts grounding-dino gte hrm_text hy_v4 hy_v4_vl hy_v4_vl_text ibert jina_embeddings_v3
lara_mini lw_detr mask2former maskformer minimax_m3_vl mistral_large4 mistral_large4_text
mm-grounding-dino nemo_speechlm nomic_bert oneformer ovis2_5 param2moe qianfan_ocr radio rf_detr
sapiens2 sarvam_moe segformer step3p7 swin timesfm2_5 unlimited_ocr zamba zamba2
"""
REARRANGED = frozenset(_REARRANGED_NAMES.split())
# transformers 5 raises on these if weights are packed, mostly where it initialises `.weight`.
_NEVER_PACKED_NAMES = """
bailing_hybrid clvp falcon falcon_mamba glm5_next glm5_next_text gpt_bigcode kimi_linear kosmos-2
longt5 mamba mamba2 modernbert modernbert-decoder modernvbert mt5 nanochat neomme olmo_hybrid pi05
pix2struct pop2piano recurrent_gemma rwkv switch_transformers t5 udop umt5 xlstm
"""
NEVER_PACKED = frozenset(_NEVER_PACKED_NAMES.split())

_TOWER = (
    r".*(vision|visual|image|video|audio|speech|projector|connector|resampler|qformer|merger"
    r"|aligner|codec|perception|token2wav|sam_model|\bvit\b)"
)
_OUTSIDE = r"(?!.*\.\d+\.)"  # of the numbered layers
_ROUTER = r".*\.(gate|router|shared_expert_gate)(\.|$)"
_TABLE = re.compile(r".*(embed|\b(wte|wpe|shared)$|_bias$|_emb$)")
_SENSITIVE = r".*\.(indexer|compressor|in_proj_(a|b|ba)|dt_proj|x_proj)(\.|$)"
# vLLM has its own names for fused experts, and would take their floats for codes.
_EXPERTS = r".*\.experts(\.|$)"
EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")
TOWER = "beside the language model"
FUSED = "fused experts, which transformers can't read one by one for this model"


def reason_to_leave(layer: str, model_type: str) -> str | None:
    """`layer` is the name of a matrix, without ".weight"."""
    leaf = layer.rpartition(".")[2]
    if re.match(_TOWER, layer):
        return TOWER
    if _TABLE.match(layer):
        return "embeddings"
    if re.match(_OUTSIDE, layer):
        return "the head, or outside the numbered layers"
    if re.match(_ROUTER, layer):
        return "routers"
    if re.match(_SENSITIVE, layer):
        return "small, and sensitive to rounding"
    if leaf in _MAYBE_CONV1D:
        return None if model_type in _WITHOUT_CONV1D else "GPT-2's Conv1D is no linear layer"
    return None if leaf in LINEAR else "not known to be linear layers"


def reason_for_stack(name: str) -> str | None:
    """For a tensor of three dimensions. None unless it holds experts."""
    if re.match(_TOWER, name) or not re.search(r"\.experts\.|moe\.|put_linear\.", name):
        return None
    return FUSED


def ignore_list(left: Mapping[str, str], quantized: Collection[str]) -> list[str]:
    """Matches the layers that are left, and none that is quantized.

    A model's modules may be named otherwise than its file's tensors, mostly at the start, and a
    tied or a new head is not in the file at all. So patterns say as little as they can.
    """
    taken = {ending for layer in quantized for ending in _endings(layer)}
    patterns = {_OUTSIDE: None}
    for layer, reason in left.items():
        shared = (p for p in (_TOWER, _OUTSIDE, _ROUTER, _SENSITIVE) if re.match(p, layer))
        general = _EXPERTS if reason == FUSED else next(shared, None)
        own = next((ending for ending in _endings(layer) if ending not in taken), None)
        patterns[general or (rf"(.*\.)?{own}$" if own else f"{re.escape(layer)}$")] = None
    return ["lm_head", *(f"re:{pattern}" for pattern in patterns)]


def _endings(layer: str) -> Iterator[str]:
    """Patterns for its last parts, from the shortest: for any number, and then for its own."""
    parts = [re.escape(part) for part in layer.split(".")]
    for each in ([r"\d+" if part.isdigit() else part for part in parts], parts):
        for start in reversed(range(len(parts) - parts[-1].isdigit())):
            yield r"\.".join(each[start:])
