"""Saved FP8 weights, with a scale for the tensor, for each row or for each block."""

from __future__ import annotations

import re

from lazyload.core.expression import WHOLE_AXIS
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes
from lazyload.layouts.base import Layout, positive
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.quantization.scheme import StoredScheme
from lazyload.rules import Unsettled

BLOCK_SCALE_SUFFIX = "_scale_inv"
_SCALE = re.compile(r"(.*)_scale(?:_inv)?", re.DOTALL)  # of that tensor, or of its layer's input


class Fp8Scheme(StoredScheme):
    def weight_of(self, layout: Layout, name: str) -> str | None:
        """Only in a checkpoint of one shard: several may each have quantized on their own."""
        match = _SCALE.fullmatch(name) if layout.world_size == 1 else None
        if not match:
            return None
        tensors = layout.probe.tensors
        weight = match[1] if match[1] in tensors else f"{name.rpartition('.')[0]}.weight"
        is_there = name in tensors and weight in tensors
        return weight if is_there and tensors[weight].dtype.name.startswith("float8") else None

    def group_size(
        self, layout: Layout, weight: str, scale: str, axis: int
    ) -> int | Unsettled | None:
        shape, scales = (layout.probe.tensors[name].shape for name in (weight, scale))
        is_blocked = scale.endswith(BLOCK_SCALE_SUFFIX) and len(scales) == len(shape) > 1
        if not is_blocked and set(scales) <= {1}:
            return WHOLE_AXIS
        if len(scales) != len(shape):
            return None
        if scales[axis] == shape[axis]:
            return 1
        if not is_blocked and scales[axis] == 1:
            return WHOLE_AXIS
        return _block_size(layout, axis - len(shape))


def _block_size(layout: Layout, axis_from_end: int) -> int | Unsettled:
    try:
        settings = attributes(layout.settings(HF_CONFIG).get("quantization_config"))
    except CheckpointError as error:
        return Unsettled(str(error))
    groups = attributes(settings.get("config_groups")).values()  # compressed-tensors
    stated = [attributes(attributes(g).get("weights")).get("block_structure") for g in groups]
    sizes = next(filter(None, [settings.get("weight_block_size"), *stated]), None)
    is_pair = isinstance(sizes, list) and len(sizes) == 2 and axis_from_end >= -2
    size = positive(sizes[axis_from_end]) if sizes and is_pair else None
    return size or Unsettled(f"no {HF_CONFIG} gives the weight_block_size of the FP8 scales")
