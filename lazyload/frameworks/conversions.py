"""Runs a framework's code that rearranges tensors on lazy ones, and takes what comes of it."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping

import torch

from lazyload.core.expression import Expression
from lazyload.frameworks.base import Computed, Origin, Tensors
from lazyload.lazy.expressions import expression_of, lazy_tensors, real_of

Convert = Callable[[dict], Mapping[str, torch.Tensor]]  # type: ignore[type-arg]


def convert_lazily(convert: Convert, saved: Mapping[str, Expression], origin: Origin) -> Tensors:
    """A result that had to be read is dropped, and is made again when its turn comes."""

    def run() -> Mapping[str, Any]:
        with torch.no_grad(), torch.device("cpu"):
            return convert(lazy_tensors(saved, origin.reading))

    def make(name: str) -> torch.Tensor:
        return real_of(run()[name])

    return {
        name: expression_of(tensor)
        or Computed(tensor.dtype, tuple(tensor.shape), partial(make, name))
        for name, tensor in run().items()
    }
