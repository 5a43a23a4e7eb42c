"""torch's tensors as the leaves of expressions, so that the engine reads them as it does files."""

from __future__ import annotations

import ctypes
from functools import lru_cache, partial
from typing import Callable, Iterator

import torch

from lazyload.core.extension import native
from lazyload.core.limits import MIB
from lazyload.core.manifest import CONJUGATE, NEGATE, Memory, Record, Stored
from lazyload.core.strides import unless_contiguous
from lazyload.errors import CheckpointError
from lazyload.runtime import devices, memory

# A GPU's copy engine can't transpose, so torch gathers a larger tensor whose rows are not runs.
MAX_SCATTERED_GPU_BYTES = 4 * MIB


def live(name: str, tensor: torch.Tensor) -> Stored:
    """Nothing is copied, so the tensor must not change until the expression has been read."""
    dtype, fault = devices.dtype_of(tensor.dtype), _fault(tensor)
    if fault or dtype is None:
        raise CheckpointError(f"{name!r} {fault or f'has the unknown dtype {tensor.dtype}'}.")
    tensor = tensor.detach()  # the original may be given other data meanwhile
    shape, itemsize = tuple(tensor.shape), dtype.itemsize
    nbytes, span_bytes = tensor.numel() * itemsize, memory.reach(tensor) * itemsize
    strides = unless_contiguous(shape, tuple(n * itemsize for n in tensor.stride()), itemsize)
    is_scattered = bool(strides and strides[-1] != itemsize)
    target = devices.cuda_target(tensor.device)
    if target:
        is_reachable = _has_driver() and not (is_scattered and span_bytes > MAX_SCATTERED_GPU_BYTES)
    else:
        is_reachable = tensor.device.type == "cpu"
    if not is_reachable:
        source = Memory(name, nbytes, partial(_through_torch, tensor))
        return Stored(dtype, shape, nbytes, Record(source, 0, nbytes, None))
    source = Memory(name, span_bytes, partial(_in_place, name, tensor, target or ()))
    fixes = (CONJUGATE if tensor.is_conj() else 0) | (NEGATE if tensor.is_neg() else 0)
    return Stored(dtype, shape, nbytes, Record(source, 0, span_bytes, None), 0, strides, fixes)


def _fault(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return "is a nested tensor. Pad it, or unbind it into a list"
    if tensor.layout is not torch.strided:
        return f"has the layout {tensor.layout}. Make it dense with to_dense()"
    if tensor.is_quantized:
        return "is one of torch's quantized tensors. Use its dequantize(), or its int_repr()"
    if tensor.is_meta:
        return "is on the meta device, so it has no values"
    if memory.is_wrapper(tensor):
        return f"is a {type(tensor).__name__}, which keeps its values in a form of its own"
    if tensor.device.type in ("cpu", "cuda") and not memory.is_backed(tensor):
        return "has no memory behind it: its storage was freed"
    return ""


@lru_cache(maxsize=None)
def _has_driver() -> bool:
    try:
        native.driver_info()
    except RuntimeError:
        return False
    return True


def _in_place(
    name: str, tensor: torch.Tensor, target: tuple[int, ...], idle: Callable[[], None]
) -> tuple[object, ...]:
    if fault := _fault(tensor):  # FSDP frees and refills storages
        raise CheckpointError(f"{name!r} {fault}.")
    devices.await_stream(tensor.device, idle)
    return (memory.address_of(tensor), *target)


def _through_torch(tensor: torch.Tensor, idle: Callable[[], None]) -> tuple[object, ...]:
    devices.await_stream(tensor.device, idle)
    if tensor.numel():  # waits for this thread's stream, since another thread may do the reading
        _read(tensor, 0, 1)
    return (partial(_read, tensor),)


def _read(tensor: torch.Tensor, offset: int, nbytes: int) -> bytes:
    """A range of the bytes that the tensor would have if it were contiguous."""
    itemsize, filled = tensor.element_size(), 0
    start, stop = offset // itemsize, -(-(offset + nbytes) // itemsize)
    block = memory.empty((stop - start,), tensor.dtype, devices.CPU)
    for part in _elements(tensor, start, stop):
        target = block[filled : filled + part.numel()].view(part.shape)
        memory.copy_bits(part.resolve_conj().resolve_neg(), target)
        filled += part.numel()
    return ctypes.string_at(memory.address_of(block) + offset % itemsize, nbytes)


def _elements(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """The views that make up a range of the elements, in order."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    width = tensor.numel() // len(tensor)
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        count = rows * width or min(width - column, stop - start)
        if rows:
            yield tensor[row : row + rows]
        else:
            yield from _elements(tensor[row], column, column + count)
        start += count
