"""Quantization schemes: those that `quantize` names, and those that are known in a checkpoint."""

from __future__ import annotations

from lazyload.layouts.base import Layout
from lazyload.quantization.compressed import COMPRESSED_SCHEMES
from lazyload.quantization.fp8 import Fp8Scheme
from lazyload.quantization.glm import GlmScheme
from lazyload.quantization.nvfp4 import Nvfp4Scheme
from lazyload.quantization.scheme import Scheme, StoredScheme

# Those that the loading calls take, from the largest result to the smallest.
GLM_SCHEMES = {scheme.name: scheme for scheme in (GlmScheme(8), GlmScheme(4))}
SCHEMES: dict[str, Scheme] = {**COMPRESSED_SCHEMES, **GLM_SCHEMES}
STORED_SCHEMES: list[StoredScheme] = [*GLM_SCHEMES.values(), Fp8Scheme(), Nvfp4Scheme()]


def find_weight(layout: Layout, name: str) -> tuple[StoredScheme, str] | None:
    """The stored weight that `name` is a scale of, with its scheme."""
    for scheme in STORED_SCHEMES if "_scale" in name else ():
        weight = scheme.weight_of(layout, name)
        if weight is not None:
            return scheme, weight
    return None
