"""Weights that hold two values in a byte, so that their shapes mislead a family's rules."""

from __future__ import annotations

from typing import Mapping

from lazyload.core.dtypes import UINT8
from lazyload.core.expression import Expression, Joined

NVFP4_GROUP_BYTES = 8  # 16 values share a scale


def nvfp4_weight(tensors: Mapping[str, Expression], layer: str) -> str | None:
    """The name of a layer's NVFP4 codes: ModelOpt's, or that of compressed-tensors."""
    scale = tensors.get(f"{layer}.weight_scale")
    if scale is None or not (scale.dtype.name.startswith("float8") and scale.shape):
        return None
    shape = (*scale.shape[:-1], scale.shape[-1] * NVFP4_GROUP_BYTES)
    names = (f"{layer}.weight", f"{layer}.weight_packed")
    return next((n for n in names if n in tensors and tensors[n][:2] == (UINT8, shape)), None)


def unpacked(tensors: Mapping[str, Expression]) -> dict[str, Expression]:
    """With each packed weight in the shape of its layer, and without values."""
    result = dict(tensors)
    for name in tensors:
        layer, _, leaf = name.rpartition(".")
        weight = nvfp4_weight(tensors, layer) if leaf == "weight_scale" else None
        if weight:
            dtype, shape, nbytes = tensors[weight][:3]
            result[f"{layer}.weight"] = Joined(dtype, (*shape[:-1], 2 * shape[-1]), nbytes, ())
    return result
