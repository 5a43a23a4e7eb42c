"""The nodes of an expression that the engine leaves to torch, worked out on staged blocks."""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import methodcaller
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from lazyload.core.expression import Arithmetic, Cast, Joined, Product, Quantized, Rescaled, Step
from lazyload.core.strides import box_at
from lazyload.engine.staging import Block
from lazyload.errors import CheckpointError
from lazyload.runtime.cast import check_range
from lazyload.runtime.devices import torch_dtype
from lazyload.runtime.memory import copy_bits, require_real_tensors

# torch gives any more to its threads, which spin while they wait for each other or for the next
# block. On a busy host, that costs more than the work.
SERIAL_ELEMENTS = 32_768


@contextmanager
def one_thread() -> Iterator[None]:
    """For products, which BLAS shares out at any size. Each change restarts a pool of torch's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def calculate(name: str, block: Block, operands: Iterator[Block]) -> None:
    """An operand lasts until the next is taken. Those of a product or a rescaling last in pairs."""
    require_real_tensors()
    node, result, values = block.tensor, as_tensor(block), map(as_tensor, operands)
    if isinstance(node, Cast):
        for source, target in zip(_runs(next(values)), _runs(result)):
            if node.is_checked:
                check_range(name, source, result.dtype)
            target.copy_(source)
    elif isinstance(node, Arithmetic):
        _work_out(node, values, result)
    elif isinstance(node, Product):
        _multiply(name, values, result, node.scale)
    elif isinstance(node, Rescaled):
        rows = next(values)
        wanted, flat = next(values), rows.flatten(1)
        flat.mul_((wanted / torch.linalg.norm(flat, dim=1))[:, None])
        _check_finite(name, flat)
        result.copy_(rows[box_at(node.origin, node.shape)])
    elif isinstance(node, Quantized):
        copy_bits(next(values)[box_at(node.origin, node.shape)], result)
    elif isinstance(node, Joined):
        for (origin, piece), own in zip(node.pieces, values):
            copy_bits(own, result[box_at(origin, piece.shape)])


def _work_out(node: Arithmetic, operands: Iterator[Tensor], result: Tensor) -> None:
    """Each step is the call that eager torch would make, so it rounds in the same way."""
    last_uses, staged = node.last_uses(), -1
    values: dict[int, Sequence[Tensor]] = {}  # of the terms that are still needed
    for at, term in enumerate(node.terms):
        if not isinstance(term, Step):
            if staged in values:
                values[staged] = [run.clone() for run in values[staged]]
            staged, values[at] = at, _runs(next(operands))
            continue
        cast = methodcaller("to", torch_dtype(term.dtype, "A tensor"))
        inputs: list[Iterator[Any]] = [
            map(cast, values[n]) if isinstance(n, int) else repeat(n.value) for n in term.inputs
        ]
        for spent in {n for n in term.inputs if type(n) is int and last_uses[n] == at}:
            del values[spent]
        if term.operator == "to":
            values[at] = list(inputs[0])
            continue
        settings = {"alpha": term.alpha.value} if term.alpha else {}
        apply = partial(getattr(torch, term.operator), **settings)
        if at in last_uses:
            values[at] = list(map(apply, *inputs))
        else:
            for target, *given in zip(_runs(result), *inputs):
                apply(*given, out=target)


def _runs(block: Tensor) -> Sequence[Tensor]:
    runs: Sequence[Tensor] = block.view(-1).split(SERIAL_ELEMENTS)
    return runs


def _multiply(name: str, factors: Iterator[Tensor], result: Tensor, scale: float) -> None:
    """The factors come in pairs, each for a run of their last axis."""
    for number, (left, right) in enumerate(zip(factors, factors)):
        if left.dim() == 3 and left.shape[1] == right.shape[0] == 1:  # this one needs no scratch
            result.addmm_(left[:, 0], right[0].t(), beta=int(number > 0))
        else:
            (result.add_ if number else result.copy_)(torch.einsum("...r,...r->...", left, right))
    _check_finite(name, result.mul_(scale))


def _check_finite(name: str, merged: Tensor) -> None:
    if not merged.sum().isfinite():
        raise CheckpointError(
            f"The adapter gives {name!r} a NaN or an infinity. Its training may have diverged: "
            "take an earlier checkpoint."
        )


def as_tensor(block: Block) -> torch.Tensor:
    dtype, shape, nbytes = block.tensor[:3]
    data = torch.frombuffer(block.buffer, dtype=torch.uint8, count=nbytes)
    return data.view(torch_dtype(dtype, "A tensor")).view(shape)
