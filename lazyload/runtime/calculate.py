"""The nodes of an expression that the engine leaves to torch, worked out on staged blocks."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from lazyload.core.expression import Arithmetic, Cast, Joined, Product, Quantized, Rescaled, Step
from lazyload.core.strides import box_at
from lazyload.engine.staging import Block
from lazyload.errors import CheckpointError
from lazyload.runtime.cast import check_range
from lazyload.runtime.devices import torch_dtype
from lazyload.runtime.memory import copy_bits, require_real_tensors


def calculate(name: str, block: Block, operands: Iterator[Block]) -> None:
    """An operand lasts until the next is taken. Those of a product or a rescaling last in pairs."""
    require_real_tensors()
    node, result, values = block.tensor, as_tensor(block), map(as_tensor, operands)
    if isinstance(node, Cast):
        source = next(values)
        if node.is_checked:
            check_range(name, source, result.dtype)
        result.copy_(source)
    elif isinstance(node, Arithmetic):
        _work_out(node, values, result)
    elif isinstance(node, Product):
        _multiply(name, values, result, node.scale)
    elif isinstance(node, Rescaled):
        rows = next(values)
        wanted, flat = next(values), rows.flatten(1)
        flat.mul_((wanted / torch.linalg.norm(flat, dim=1))[:, None])
        result.copy_(rows[box_at(node.origin, node.shape)])
    elif isinstance(node, Quantized):
        copy_bits(next(values)[box_at(node.origin, node.shape)], result)
    elif isinstance(node, Joined):
        for (origin, piece), own in zip(node.pieces, values):
            copy_bits(own, result[box_at(origin, piece.shape)])


def _work_out(node: Arithmetic, operands: Iterator[torch.Tensor], result: torch.Tensor) -> None:
    """Each step is the call that eager torch would make, so it rounds in the same way."""
    last_uses = node.last_uses()
    operand, staged = -1, result  # the term that lies in the last operand's buffer, and that
    values: dict[int, torch.Tensor] = {}  # of the terms that are still needed
    for at, term in enumerate(node.terms):
        if not isinstance(term, Step):
            if operand in values:
                values[operand] = values[operand].clone()
            operand, staged = at, next(operands)
            values[at] = staged
            continue
        dtype = torch_dtype(term.dtype, "A tensor")
        inputs = [values[own].to(dtype) if isinstance(own, int) else own[0] for own in term.inputs]
        spent = [values.pop(own) for own in set(term.inputs) if last_uses.get(own) == at]
        if term.operator == "to":
            values[at] = inputs[0]
            continue
        settings: dict[str, Any] = {"alpha": term.alpha.value} if term.alpha else {}
        spare = [own for own in spent if own.dtype is dtype] if at in last_uses else [result]
        if spare:
            settings["out"] = spare[0]
            operand = at if spare[0] is staged else operand
        values[at] = getattr(torch, term.operator)(*inputs, **settings)


def _multiply(name: str, factors: Iterator[Tensor], result: Tensor, scale: float) -> None:
    """The factors come in pairs, each for a run of their last axis."""
    for number, (left, right) in enumerate(zip(factors, factors)):
        if left.dim() == 3 and left.shape[1] == right.shape[0] == 1:  # this one needs no scratch
            result.addmm_(left[:, 0], right[0].t(), beta=int(number > 0))
        else:
            (result.add_ if number else result.copy_)(torch.einsum("...r,...r->...", left, right))
    if not result.mul_(scale).sum().isfinite():
        raise CheckpointError(
            f"The adapter gives {name!r} a NaN or an infinity. Its training may have diverged: "
            "take an earlier checkpoint."
        )


def as_tensor(block: Block) -> torch.Tensor:
    dtype, shape, nbytes = block.tensor[:3]
    data = torch.frombuffer(block.buffer, dtype=torch.uint8, count=nbytes)
    return data.view(torch_dtype(dtype, "A tensor")).view(shape)
