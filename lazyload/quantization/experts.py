"""Experts that are stored fused, in three dimensions, as one matrix for each."""

from __future__ import annotations

from lazyload.core.expression import Expression
from lazyload.core.slicing import crop
from lazyload.core.views import Geometry, select
from lazyload.quantization.scheme import Tensors

# The types for which transformers reads single experts, by the names of their projections.
_USUAL = """
afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo
glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba llama4 llama4_text olmoe qwen2_moe
qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next solar_open
"""
_LIKE_MIXTRAL = ("minimax", "minimax_m2", "mixtral", "phimoe")
PROJECTIONS = {
    **dict.fromkeys(_USUAL.split(), ("gate_proj", "up_proj", "down_proj")),
    **dict.fromkeys(_LIKE_MIXTRAL, ("w1", "w3", "w2")),
}


def unfuse_experts(tensors: Tensors, model_type: str) -> dict[str, Expression]:
    """Those that it can't take apart stay as they are."""
    result: dict[str, Expression] = {}
    for name, tensor in tensors.items():
        block, _, leaf = name.rpartition(".")
        is_fused = block.endswith(".experts") and leaf in ("gate_up_proj", "down_proj")
        is_turned = _is_turned(tensors, block) if is_fused and model_type in PROJECTIONS else None
        if is_turned is None:
            result[name] = tensor
            continue
        gate, up, down = PROJECTIONS[model_type]
        parts = [down] if leaf == "down_proj" else [gate, up]
        experts, rows, columns = tensor.shape
        for expert in range(experts):
            stack = crop(tensor, (slice(expert, expert + 1), slice(0, rows), slice(0, columns)))
            shape, strides = (rows, columns), (columns, 1)
            if is_turned:
                shape, strides = shape[::-1], strides[::-1]
            shape = shape[0] // len(parts), shape[1]
            for index, part in enumerate(parts):
                geometry = Geometry(shape, strides, index * shape[0] * strides[0])
                result[f"{block}.{expert}.{part}.weight"] = select(stack, geometry)
    if model_type in _LIKE_MIXTRAL:  # fused experts come with the block's name in memory
        return {_published(name): tensor for name, tensor in result.items()}
    return result


def _published(name: str) -> str:
    return name.replace(".mlp.router.", ".mlp.gate.").replace(".mlp.", ".block_sparse_moe.")


def _is_turned(tensors: Tensors, block: str) -> bool | None:
    """Whether each matrix is stored transposed, as Llama 4's are. None if neither way fits."""
    first, second = (tensors.get(f"{block}.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    if not (first and second and len(second.shape) == 3 and second.nbytes):
        return None
    experts, rows, columns = second.shape
    if first.shape == (experts, 2 * columns, rows):
        return False
    return True if first.shape == (experts, columns, 2 * rows) else None
