"""Floats that belong to a quantized weight, whichever tool made it. A cast would destroy them."""

from __future__ import annotations

import re

from lazyload.core.dtypes import DTYPES
from lazyload.quantization.scheme import Tensors

# What tools call the floats beside a quantized weight, and those of an FP8 attention cache.
_SCALE_NAME = re.compile(r"scale|absmax|quant_map|zero|^SCB$", re.IGNORECASE)
_CACHE_SCALE_NAME = re.compile(r"(k|v|q|kv|prob)_scale")
_BITSANDBYTES = ".quant_state.bitsandbytes__"  # follows the name of a weight that it packed
_PACKED_DTYPES = {DTYPES[name] for name in ("int8", "uint8", "int16", "int32", "uint32")}


def packed_names(tensors: Tensors) -> set[str]:
    """Scales, of which a cast would round small ones to 0, and codes under a float dtype."""
    found = {name.partition(_BITSANDBYTES)[0] for name in tensors if _BITSANDBYTES in name}
    weights = [
        name
        for name, (dtype, shape, *_) in tensors.items()
        if dtype.kind == "raw" or (dtype in _PACKED_DTYPES and len(shape) > 1)
    ]
    owners = {owner for name in (*weights, *found) for owner in (name, name.rpartition(".")[0])}
    for name in tensors if owners else ():
        owner, _, leaf = name.rpartition(".")
        if (owner in owners and _SCALE_NAME.search(leaf)) or _CACHE_SCALE_NAME.fullmatch(leaf):
            found.add(name)
    return found
