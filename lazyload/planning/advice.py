"""Which other options would make a result small enough."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from lazyload.core.text import size
from lazyload.errors import CheckpointError
from lazyload.planning.catalog import Catalog
from lazyload.planning.specs import Target, distinct_bytes
from lazyload.quantization import GLM_SCHEMES
from lazyload.quantization.scheme import Scheme

MAX_DEGREE_FACTOR = 16
MAX_SUGGESTED_DEGREE = 128


def advise(catalog: Catalog, rank: int, target: Target, share: float) -> str:
    """The smallest change of `world_size` for each `quantize` that would shrink a rank enough."""
    budget_bytes = share * distinct_bytes(catalog.specs(rank, target))
    degree, choices = catalog.degree(target), []
    degrees = range(degree, min(degree * MAX_DEGREE_FACTOR, max(degree, MAX_SUGGESTED_DEGREE)) + 1)
    schemes: list[Scheme | None] = [None, *GLM_SCHEMES.values()]
    for scheme in schemes[schemes.index(target.scheme) :]:
        for world_size in degrees:
            other = replace(target, world_size=world_size, scheme=scheme)
            with suppress(CheckpointError):
                nbytes = distinct_bytes(catalog.specs(0, other))
                if nbytes <= budget_bytes:
                    quantize = f', quantize="{scheme.name}"' if scheme else ""
                    choices.append(f"world_size={world_size}{quantize} ({size(nbytes)} a rank)")
                    break
    if not choices:
        return "No world_size or quantize makes it fit. Free some memory, or use iter_tensors."
    return f"With this much memory for each rank, these would fit: {'; '.join(choices)}."
