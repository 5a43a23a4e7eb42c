"""The schemes of the compressed-tensors format that need no calibration data."""

from __future__ import annotations

import struct
from typing import Any

from lazyload.core.dtypes import DTYPES, DType
from lazyload.core.expression import WHOLE_AXIS, Expression, Quantizer, Result
from lazyload.core.manifest import Inline, Record, Shape, Stored
from lazyload.quantization.scheme import Scheme

GROUP = 128


class CompressedScheme(Scheme):
    def __init__(self, name: str, type: str, bits: int, group: Shape) -> None:
        """`type` is "float" or "int", and `group` the rows and columns that share a scale."""
        self.name = self.fingerprint = name
        self.type, self.bits, self.group = type, bits, group

    def quantizer(self, dtype: DType) -> Quantizer:
        scales = Result("_scale", dtype, self.group)
        if self.type == "float":
            return Quantizer("float8", (Result("", DTYPES["float8_e4m3fn"], (1, 1)), scales))
        codes = Result("_packed", DTYPES["int32"], (1, 32 // self.bits))
        return Quantizer(f"offset{self.bits}", (codes, scales))

    def apply(self, name: str, weight: Expression) -> dict[str, Expression]:
        results = super().apply(name, weight)
        if self.type == "int":
            data = struct.pack("<2q", *weight.shape)
            record = Record(Inline(name, len(data), data), 0, len(data), None)
            results[f"{name}_shape"] = Stored(DTYPES["int64"], (2,), len(data), record)
        return results

    def takes(self, weight: Shape) -> bool:
        return self.group[1] == WHOLE_AXIS or weight[1] % self.group[1] == 0

    def config_entry(self, ignore: list[str]) -> dict[str, Any]:
        """Every setting is written out, since the presets have changed between versions."""
        weights: dict[str, Any] = {"strategy": "group", "group_size": GROUP}
        inputs = dict(weights)
        if self.group[1] == WHOLE_AXIS:
            weights, inputs = {"strategy": "channel"}, {"strategy": "token"}
        elif self.group[0] > 1:
            weights = {"strategy": "block", "block_structure": list(self.group)}
        common, is_float = {"num_bits": self.bits, "type": self.type}, self.type == "float"
        format = "float-quantized" if is_float else "pack-quantized"
        group = {
            "targets": ["Linear"],
            "format": format,
            "weights": {**common, **weights, "symmetric": True, "dynamic": False},
            "input_activations": (
                {**common, **inputs, "symmetric": True, "dynamic": True} if is_float else None
            ),
        }
        return {
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignore,
        }


COMPRESSED_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        CompressedScheme("fp8", "float", 8, (1, WHOLE_AXIS)),
        CompressedScheme("fp8-block", "float", 8, (GROUP, GROUP)),
        CompressedScheme("w8a16", "int", 8, (1, GROUP)),
        CompressedScheme("w4a16", "int", 4, (1, GROUP)),
    )
}
