"""What `dtype` and `quantize` do to the tensors of a save, and to its config."""

from __future__ import annotations

from typing import Callable, Mapping

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression, cast
from lazyload.quantization.packed import packed_names


def cast_weights(
    tensors: Mapping[str, Expression], dtype: DType | None, is_weight: Callable[[str], bool]
) -> dict[str, Expression]:
    """Tied names stay one object. The floats of a quantized weight are spared."""
    results = dict(tensors)
    spared = packed_names(tensors) if dtype else ()
    made: dict[int, Expression] = {}
    for name, tensor in tensors.items():
        if dtype and tensor.dtype.kind == "float" and name not in spared and is_weight(name):
            results[name] = made.setdefault(id(tensor), cast(tensor, dtype))
    return results
