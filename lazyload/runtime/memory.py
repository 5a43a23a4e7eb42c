"""What lies behind a tensor. The engine is given no pointer that has not been checked here."""

from __future__ import annotations

from contextlib import suppress
from operator import methodcaller
from typing import Any, Callable, Iterable, Sequence

import torch

from lazyload.errors import UsageError
from lazyload.runtime import torch_private

# DeepSpeed's zero.Init and accelerate replace torch.empty with one that picks another dtype or
# device, and the engine writes to the pointer as it is.
_torch = torch_private.unpatched_functions
empty_like: Callable[..., torch.Tensor] = _torch.empty_like
storage_of: Any = methodcaller("untyped_storage" if torch_private.VERSION >= (2, 0) else "storage")
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def empty(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> torch.Tensor:
    if strides is None:
        tensor: torch.Tensor = _torch.empty(shape, dtype=dtype, device=device)
    else:
        tensor = _torch.empty_strided(shape, strides, dtype=dtype, device=device)
    made = type(tensor), tensor.dtype, tensor.device.type, tensor.shape
    if made != (torch.Tensor, dtype, device.type, tuple(shape)) or (
        device.type in ("cpu", "cuda") and not is_backed(tensor)
    ):
        raise _no_memory(tensor)
    return tensor


def require_real_tensors() -> None:
    empty((1,), torch.uint8, torch.device("cpu"))


def address_of(tensor: torch.Tensor) -> int:
    """For a tensor that was made by `empty`, like one that was, or passed `is_backed`."""
    address = tensor.data_ptr() if type(tensor) is torch.Tensor or not is_wrapper(tensor) else 0
    if not address and tensor.numel():
        raise _no_memory(tensor)
    return address


def element_bytes(dtype: torch.dtype) -> int:
    return int(_torch.empty(0, dtype=dtype, device="cpu").element_size())


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a subclass keeps the values elsewhere, as DTensor and torchao's weights do."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def reach(tensor: torch.Tensor) -> int:
    """From its first element to its last, in elements."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))


def storage_id(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views. One without a storage has an id of its own."""
    if not is_wrapper(tensor):
        with suppress(RuntimeError):  # it is sparse, or a meta tensor of an old torch
            return int(torch_private.storage_handle(storage_of(tensor)))
    return id(tensor)


def is_backed(tensor: torch.Tensor) -> bool:
    elements = tensor.numel() if tensor.is_contiguous() else reach(tensor)
    if not elements:
        return True
    try:
        storage = storage_of(tensor)
        needed_bytes = (tensor.storage_offset() + elements) * tensor.element_size()
        return bool(storage.data_ptr() and storage.nbytes() >= needed_bytes)
    except RuntimeError:  # what torch.func wraps has no storage
        return False


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share their memory, as in an expanded or an unfolded tensor."""
    covered = 1
    for stride, length in sorted(zip(strides, shape)):
        if length > 1 and stride < covered:
            return 0 not in shape
        covered += (length - 1) * stride
    return False


def is_writable(tensor: torch.Tensor) -> bool:
    """Whether the engine may be given the memory of a tensor that is no wrapper."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or tensor.is_quantized:
        return False
    overlaps = not tensor.is_contiguous() and may_overlap(tensor.shape, tensor.stride())
    return not overlaps and is_backed(tensor)


def copy_bits(values: torch.Tensor, target: torch.Tensor) -> None:
    """torch has no copy kernel for some packed dtypes, so those go as integers."""
    if values.dtype is target.dtype and values.element_size() <= 2 and not is_wrapper(target):
        same_width = torch.uint8 if values.element_size() == 1 else torch.int16
        if not target.is_neg():
            values, target = values.view(same_width), target.view(same_width)
    # A model that was built in inference mode can be written only in that mode.
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(values)


def mark_written(tensors: Iterable[torch.Tensor]) -> None:
    """Moves autograd's version counters, so that a graph from before the load refuses to run."""
    increment = getattr(torch.autograd.graph, "increment_version", _write_nothing)
    for tensor in tensors:
        if not tensor.is_inference():
            increment(tensor)


def _write_nothing(tensor: torch.Tensor) -> None:
    tensor.detach().as_strided((0,), (1,)).zero_()


def _no_memory(tensor: torch.Tensor) -> UsageError:
    return UsageError(
        f"torch gives a {type(tensor).__name__} without the memory that was asked for, as it does "
        "under FakeTensorMode. Load outside that mode. For shapes alone, use open_checkpoint."
    )
