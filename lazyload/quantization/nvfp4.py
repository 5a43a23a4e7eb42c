"""Saved NVFP4 weights: two values in a byte, a float8 scale for each 16, and scalar scales."""

from __future__ import annotations

from lazyload.core.expression import WHOLE_AXIS
from lazyload.layouts.base import Layout
from lazyload.layouts.packing import NVFP4_GROUP_BYTES, nvfp4_weight
from lazyload.quantization.scheme import StoredScheme


class Nvfp4Scheme(StoredScheme):
    def weight_of(self, layout: Layout, name: str) -> str | None:
        """Only in a checkpoint of one shard: several may each have quantized on their own."""
        layer, _, leaf = name.rpartition(".")
        if layout.world_size > 1 or "_scale" not in leaf or name not in layout.probe.tensors:
            return None
        return nvfp4_weight(layout.probe.tensors, layer)

    def group_size(self, layout: Layout, weight: str, scale: str, axis: int) -> int | None:
        scales = layout.probe.tensors[scale].shape
        if scale.endswith(".weight_scale"):
            return NVFP4_GROUP_BYTES if axis == len(scales) - 1 else 1
        return WHOLE_AXIS if set(scales) <= {1} else None
