"""`+`, `-`, `*` and `/` extend an expression, wherever blocks give the bits of eager torch.

Each function gives None where they would not, or where eager torch raises an error.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from math import prod
from typing import Any, NamedTuple, Sequence

import torch

from lazyload.core.expression import Expression, is_stored, operands_of, operate
from lazyload.core.views import Geometry
from lazyload.lazy import operations
from lazyload.lazy.buffer import Buffer, View, make_real
from lazyload.lazy.joint import joint_reader
from lazyload.lazy.results import pass_as_real
from lazyload.lazy.wrapper import Wrapper, live_tensors
from lazyload.runtime import devices, memory, torch_private

MAX_TERMS = 8192
MAX_DEPTH = 12  # of joins, casts and arithmetic within each other, which may double at each turn
REREAD_SHARE = 1 / 8  # what a use counts for, where a tensor that is read twice stays in memory
_NUMBERS = (int, float, bool)
_ALIASES = {
    "add": "add",
    "sub": "sub subtract",
    "mul": "mul multiply",
    "div": "div divide true_divide",
    "neg": "neg negative",
    "reciprocal": "reciprocal",
}


class _Call(NamedTuple):
    operator: str
    is_in_place: bool = False
    is_reflected: bool = False


CALLS: dict[Any, _Call] = {
    getattr(owner, name + suffix): _Call(operator, is_in_place=bool(suffix))
    for operator, names in _ALIASES.items()
    for name in names.split()
    for owner, suffix in ((torch, ""), (torch.Tensor, ""), (torch.Tensor, "_"))
}
CALLS[torch.Tensor.__rsub__] = CALLS[torch.rsub] = _Call("sub", is_reflected=True)
_DIVIDE_NUMBER = torch.Tensor.__rtruediv__
CALLS[_DIVIDE_NUMBER] = _Call("div", is_reflected=True)


def run_arithmetic(func: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """For one of CALLS."""
    operator, is_in_place, is_reflected = CALLS[func]
    args, alpha = [*map(_plain, args)], _plain(kwargs.get("alpha"))
    lazies = [arg for arg in args if type(arg) not in _NUMBERS]
    if len(args) > 2 or kwargs.keys() - {"alpha"} or type(alpha) not in (*_NUMBERS, type(None)):
        return None
    if not lazies or not all(map(_is_operand, lazies)) or torch_private.count_dispatch_modes():
        return None
    if func is torch.Tensor.add and type(args[-1]) is int and not args[-1]:
        return None  # `lazy + 0` is the way to ask for a real tensor
    if func is _DIVIDE_NUMBER:  # torch multiplies by the reciprocal
        inverse = run_arithmetic(torch.reciprocal, args[:1], {})
        return inverse if inverse is None else run_arithmetic(torch.mul, (inverse, args[1]), {})
    dtype = _result_dtype(getattr(torch, operator), args[::-1] if is_reflected else args, kwargs)
    if dtype is None or not _is_alike_in_blocks(dtype, lazies):
        return None
    if alpha not in (None, 1, -1) and not _scales_alike_anywhere(dtype, len(lazies)):
        views = [lazy._view for lazy in lazies]  # torch's loops must meet the gaps of a slice too
        make_real([buffer for buffer, geometry in views if not operations.is_dense(geometry)])
        return None
    if is_in_place and not (_result_dtype(func, args, kwargs) and _can_be_rewritten(*lazies)):
        return None
    operands = [arg if type(arg) in _NUMBERS else arg._view for arg in args]
    view = _extended(operator, dtype, operands[::-1] if is_reflected else operands, alpha)
    if view is None:
        return None
    pass_as_real(view.buffer.reader)
    return _rewrite(args[0], view.buffer) if is_in_place else type(lazies[0])(view)


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, float) else value  # numpy's float64 is one


def _is_operand(tensor: Any) -> bool:
    """A GPU rounds in other ways, and load_into's hooks would meet its rules for casts."""
    if not isinstance(tensor, Wrapper) or tensor.requires_grad:
        return False
    buffer, (shape, strides, _) = tensor._view
    return (
        buffer.device.type == "cpu"
        and buffer.source.dtype.kind in ("float", "integer")
        and not (buffer.reader.is_strict or memory.may_overlap(shape, strides))
    )


def _result_dtype(func: Any, args: Sequence[Any], kwargs: Any) -> torch.dtype | None:
    """torch itself tells, from tensors of one element."""
    samples = [
        arg
        if type(arg) in _NUMBERS
        else memory.empty((1,) * min(arg.dim(), 1), arg.dtype, devices.CPU)
        for arg in args
    ]
    try:
        dtype: torch.dtype = func(*samples, **kwargs).dtype
    except (RuntimeError, TypeError, OverflowError):
        return None
    return dtype


def _is_alike_in_blocks(dtype: torch.dtype, lazies: Sequence[Wrapper]) -> bool:
    first, last = lazies[0], lazies[-1]
    if first.shape != last.shape or not first.numel():
        return False
    # torch takes a lone element as a number, without rounding it first.
    return first.numel() > 1 or dtype.itemsize != 2 or first.dtype is last.dtype


@lru_cache(None)
def _scales_alike_anywhere(dtype: torch.dtype, tensors: int) -> bool:
    """With `alpha`, torch's vector loop rounds once. The loop for the rest may round twice."""
    if tensors == 1 or not dtype.is_floating_point:
        return not dtype.is_floating_point
    counts = torch.arange(1, 1025, dtype=torch.float64, device="cpu")
    first, second = counts.sin().to(dtype), counts.cos().to(dtype)
    pairs = zip(first.split(7), second.split(7))
    in_parts = torch.cat([torch.add(*pair, alpha=0.3) for pair in pairs])
    strided = torch.add(first[::2], second[::2], alpha=0.3)
    whole = torch.add(first, second, alpha=0.3)
    return torch.equal(whole, in_parts) and torch.equal(whole[::2], strided)


def _extended(operator: str, dtype: torch.dtype, operands: list[Any], alpha: Any) -> View | None:
    views = [own for own in operands if type(own) is View]
    first, known = views[0], devices.dtype_of(dtype)
    like = operations.like(first, dtype)  # torch lays the result out as its first tensor
    terms: list[Any] = [
        operations.permute_as(own, like).expression() if type(own) is View else own
        for own in operands
    ]
    tensors = [own for own in terms if type(own) not in _NUMBERS]
    if known is None or not all(own and _is_within(own, MAX_DEPTH) for own in tensors):
        return None
    if any(buffer.count_read(geometry, REREAD_SHARE) for buffer, geometry in views):
        return None
    result = operate(operator, known, terms, alpha)
    if len(result.terms) > MAX_TERMS:
        return None
    reader = reduce(joint_reader, [buffer.reader for buffer, _ in views])
    buffer = Buffer(reader, first.buffer.name, result, dtype, devices.CPU)
    return View(buffer, Geometry(first.geometry.shape, like.stride(), 0))


def _is_within(tensor: Expression, depth: int) -> bool:
    if is_stored(tensor):
        return True
    return depth > 0 and all(_is_within(own, depth - 1) for own in operands_of(tensor))


def _can_be_rewritten(target: Wrapper, other: Wrapper | None = None) -> bool:
    """Whether it is all of its buffer, and no view or graph would have to learn of the change."""
    buffer, geometry = target._view
    if target.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if not buffer.has_one_dtype or prod(geometry.shape) != buffer.count:
        return False
    if other is not None and other._view.buffer is buffer and other._view != target._view:
        return False
    aliases = (target, *live_tensors(buffer))
    return not any(own.requires_grad or own._lineage.base is not None for own in aliases)


def _rewrite(target: Wrapper, result: Buffer) -> Wrapper | None:
    buffer = target._view.buffer
    source = result.reader.cast(result.source, buffer.dtype)
    if source is None:
        return None
    buffer.reader, buffer.source = result.reader, source
    result.reader.tensors.update(buffer.tensors)
    if not target.is_inference():
        torch.autograd.graph.increment_version(target)
    return target
