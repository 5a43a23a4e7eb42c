"""torch's tensors as the places of requests: those that exist, and new ones."""

from __future__ import annotations

import torch

from lazyload.core.strides import unless_contiguous
from lazyload.engine.engine import Named
from lazyload.planning.requests import HOST, Medium, Place, Request, request_whole
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, memory


def medium_of(device: torch.device) -> Medium:
    if devices.cuda_target(device):
        return Medium.GPU
    return Medium.HOST if device == devices.CPU else Medium.OPAQUE


def new_place(device: torch.device, held_bytes: int = 0) -> Place:
    medium = medium_of(device)
    if medium is HOST.medium and not held_bytes:
        return HOST
    return Place(medium, str(device), None, held_bytes)


def place_of(tensor: torch.Tensor, held_bytes: int) -> Place:
    """A subclass may have a copy_ of its own."""
    if type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
        return Place(Medium.OPAQUE, str(tensor.device), None, held_bytes)
    return memory_of(tensor, held_bytes)


def memory_of(tensor: torch.Tensor, held_bytes: int = 0) -> Place:
    """For a tensor that `is_writable`."""
    place = new_place(tensor.device, held_bytes)
    return place if tensor.is_contiguous() else with_strides(place, tensor, tensor.element_size())


def with_strides(place: Place, like: torch.Tensor, itemsize: int) -> Place:
    strides = tuple(stride * itemsize for stride in like.stride())
    return place._replace(byte_strides=unless_contiguous(tuple(like.shape), strides, itemsize))


def request_new(specs: list[TensorSpec], device: torch.device) -> list[Request]:
    """Refuses, before anything is read, a dtype that this torch lacks."""
    for dtype, name in {tensor.dtype: name for name, tensor in reversed(specs)}.items():
        devices.torch_dtype(dtype, name)
    return request_whole(specs, new_place(device))


def allocate(wanted: Named, device: torch.device) -> list[torch.Tensor]:
    examples: dict[object, torch.Tensor] = {}  # empty_like takes half the time of empty
    empty_like, tensors = memory.empty_like, []
    for each in wanted:
        dtype, shape = key = each.tensor[:2]
        example = examples.get(key)
        if example is None:
            tensor = memory.empty(shape, devices.torch_dtype(dtype, each.name), device)
            examples[key] = tensor
        else:
            tensor = empty_like(example)
        tensors.append(tensor)
    return tensors
