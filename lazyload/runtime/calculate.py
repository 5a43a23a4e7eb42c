"""The nodes of an expression that the engine leaves to torch, worked out on staged blocks."""

from __future__ import annotations

from typing import Iterator

import torch

from lazyload.core.expression import Arithmetic, Cast, Joined, Quantized
from lazyload.core.strides import box_at
from lazyload.engine.staging import Block
from lazyload.runtime.cast import check_range
from lazyload.runtime.devices import torch_dtype
from lazyload.runtime.memory import copy_bits, require_real_tensors


def calculate(name: str, block: Block, operands: Iterator[Block]) -> None:
    """An operand lasts until the next is taken."""
    require_real_tensors()
    node, result, values = block.tensor, as_tensor(block), map(as_tensor, operands)
    if isinstance(node, Cast):
        source = next(values)
        if node.is_checked:
            check_range(name, source, result.dtype)
        result.copy_(source)
    elif isinstance(node, Arithmetic):
        apply = getattr(result.copy_(next(values)), f"{node.operator}_")
        for operand in node.operands[1:]:
            apply(next(values) if isinstance(operand, tuple) else operand)
    elif isinstance(node, Quantized):
        copy_bits(next(values)[box_at(node.origin, node.shape)], result)
    elif isinstance(node, Joined):
        for (origin, piece), own in zip(node.pieces, values):
            copy_bits(own, result[box_at(origin, piece.shape)])


def as_tensor(block: Block) -> torch.Tensor:
    dtype, shape, nbytes = block.tensor[:3]
    data = torch.frombuffer(block.buffer, dtype=torch.uint8, count=nbytes)
    return data.view(torch_dtype(dtype, "A tensor")).view(shape)
