"""GLM-130B's int8 and int4: a float16 scale for each row. docs/glm-130b.md has the arithmetic."""

from __future__ import annotations

import re
from typing import Any, Callable

from lazyload.core.dtypes import FLOAT16, INT8, DType
from lazyload.core.expression import WHOLE_AXIS, Quantizer, Result
from lazyload.errors import CheckpointError
from lazyload.layouts.base import Layout
from lazyload.quantization.packed import packed_names
from lazyload.quantization.scheme import Scheme, StoredScheme, Tensors

SCALES = Result("_scale", FLOAT16, (1,))
# Matrices that no family quantizes: tables, the output layer and norms.
_NEVER_QUANTIZED = re.compile(
    r"embed|norm|\b(wte|wpe|shared|lm_head|output_layer|final_linear)\b|^output\.|attention_bias"
)


class GlmScheme(Scheme, StoredScheme):
    overrides_rules = True

    def __init__(self, bits: int) -> None:
        self.name, self.bits, self.fingerprint = f"int{bits}", bits, bits

    def quantizer(self, dtype: DType) -> Quantizer:
        return Quantizer(f"signed{self.bits}", (Result("", INT8, (1, 8 // self.bits)), SCALES))

    def select(self, source: str, tensors: Tensors, is_linear: Callable[[str], bool]) -> set[str]:
        """The names of the weights that it applies to. Raises if one of them can't be taken."""
        names = [name for name, t in tensors.items() if len(t.shape) == 2 and is_linear(name)]
        refusal, packed = f"{source} can't be quantized to {self.name}", packed_names(tensors)
        if not names:
            raise CheckpointError(
                f"{refusal}: none of its tensors is a linear layer of a known family."
            )
        for name in names:
            dtype, shape = tensors[name][:2]
            if dtype.kind != "float" or name in packed or name + SCALES.suffix in tensors:
                raise CheckpointError(
                    f"{refusal}: {name!r} is already quantized ({dtype}). Load it without "
                    "quantize, or quantize the fp16 source."
                )
            if shape[1] * self.bits % 8 or 0 in shape:
                raise CheckpointError(
                    f"{refusal}: {name!r} has shape {list(shape)} on this rank, and int4 packs "
                    "columns in pairs, so their number can't be odd. Choose another world_size, or "
                    "int8."
                )
        return set(names)

    def config_entry(self) -> dict[str, Any]:
        """For config.json. transformers refuses one with no quant_method, but skips others."""
        return {"lazyload": self.name, "note": "Only lazyload reads these quantized weights."}

    def weight_of(self, layout: Layout, name: str) -> str | None:
        weight = name[: -len(SCALES.suffix)]
        is_scale = name.endswith(SCALES.suffix) and _is_quantized(layout.probe.tensors, weight)
        return weight if is_scale else None

    def group_size(self, layout: Layout, weight: str, scale: str, axis: int) -> int:
        return (*SCALES.cell, WHOLE_AXIS)[axis]


def saved_scheme(tensors: Tensors) -> str | None:
    """From the shapes: int4 halves a layer's columns, which are otherwise the hidden size."""
    shapes = {name: t.shape for name, t in tensors.items() if _is_quantized(tensors, name)}
    qkv = next((s for name, s in shapes.items() if name.endswith("query_key_value.weight")), None)
    dense = next((s for name, s in shapes.items() if name.endswith("attention.dense.weight")), None)
    return ("int8" if qkv[1] == dense[0] else "int4") if qkv and dense else None


def unknown_linear(tensors: Tensors, is_linear: Callable[[str], bool]) -> list[str]:
    """What looks like a linear layer, or a stack of experts, and is not quantized."""
    return [
        name
        for name, tensor in tensors.items()
        if tensor.dtype.kind == "float"
        and len(tensor.shape) == (3 if "expert" in name and "weight" not in name else 2)
        and (len(tensor.shape) == 3 or name.endswith("weight"))
        and not (is_linear(name) or _NEVER_QUANTIZED.search(name))
    ]


def _is_quantized(tensors: Tensors, name: str) -> bool:
    weight, scale = tensors.get(name), tensors.get(name + SCALES.suffix)
    if weight is None or scale is None:
        return False
    return weight.dtype is INT8 and len(weight.shape) == 2 and scale.shape == weight.shape[:1]
