"""The operations that only extend an expression. Each gives None where it can't."""

from __future__ import annotations

from functools import reduce
from typing import Any, Sequence

import torch

from lazyload.core.slicing import concatenate
from lazyload.core.strides import contiguous_strides
from lazyload.core.views import Geometry
from lazyload.lazy.buffer import Buffer, View
from lazyload.lazy.joint import joint_reader

_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


def as_meta(view: View) -> torch.Tensor:
    """torch works out what an operation does to a shape, on this."""
    buffer = view.buffer
    return torch.empty(buffer.count, dtype=buffer.dtype, device="meta").as_strided(*view.geometry)


def like(view: View, dtype: torch.dtype) -> torch.Tensor:
    """A meta tensor with the strides that a copy gets. empty_like would import sympy for it."""
    shape, strides, _ = view.geometry
    strides = strides if is_dense(view.geometry) else _compacted(view.geometry)
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def is_dense(geometry: Geometry) -> bool:
    """Then a copy keeps its strides, even those of the axes with one element."""
    axes = zip(geometry.shape, geometry.strides, _compacted(geometry))
    return all(length == 1 or own == dense for length, own, dense in axes)


def _compacted(geometry: Geometry) -> tuple[int, ...]:
    shape, strides, _ = geometry
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    dense = dense_strides(tuple(shape[axis] for axis in order))
    return tuple(dense[order.index(axis)] for axis in range(len(shape)))


def view_like(buffer: Buffer, meta: torch.Tensor) -> View | None:
    if meta.dtype is not buffer.dtype or meta.is_conj() or meta.is_neg():
        return None
    return View(buffer, _geometry_of(meta))


def view_as_dtype(view: View, dtype: torch.dtype) -> View:
    geometry = _geometry_of(as_meta(view).view(dtype))
    return View(view.buffer.viewed_as(dtype), geometry)


def narrow(view: View, axis: Any, start: Any, length: Any) -> View | None:
    buffer, (shape, strides, offset) = view
    if not (type(axis) is type(start) is type(length) is int and -len(shape) <= axis < len(shape)):
        return None
    if not 0 <= start <= start + length <= shape[axis]:
        return None
    lengths = list(shape)
    lengths[axis] = length
    geometry = _new(Geometry, (tuple(lengths), strides, offset + start * strides[axis]))
    return _new(View, (buffer, geometry))


def expand(view: View, shape: tuple[int, ...]) -> View:
    if shape == view.geometry.shape:
        return view
    return view_like(view.buffer, as_meta(view).expand(shape)) or view


def permute_as(view: View, like: torch.Tensor) -> View:
    """With its axes in the order in which those of `like` lie in memory."""
    buffer, (shape, strides, offset) = view
    order = sorted(range(len(shape)), key=lambda axis: -like.stride()[axis])
    in_order = Geometry(tuple(shape[a] for a in order), tuple(strides[a] for a in order), offset)
    return View(buffer, in_order)


def copy(view: View, like: torch.Tensor, device: torch.device) -> View | None:
    """`like` has the copy's dtype and strides."""
    buffer, in_order = permute_as(view, like)
    tensor = buffer.expression_for(in_order)
    tensor = tensor and buffer.reader.cast(tensor, like.dtype)
    if tensor is None:
        return None
    return view_like(Buffer(buffer.reader, buffer.name, tensor, like.dtype, device), like)


def join(views: Sequence[View], axis: int, is_stacked: bool) -> View | None:
    if all(_is_channels_last(view.geometry) for view in views):
        return None  # the result would be so too
    if is_stacked:
        if not -len(views[0].geometry.shape) - 1 <= axis <= len(views[0].geometry.shape):
            return None
        return join([_unsqueeze(view, axis) for view in views], axis, False)
    first, shape = views[0].buffer, views[0].geometry.shape
    if not -len(shape) <= axis < len(shape):
        return None
    axis, dtype, found = axis % len(shape), first.dtype, []
    for buffer, _ in views:
        dtype = torch.promote_types(dtype, buffer.dtype) if buffer.dtype is not dtype else dtype
    for buffer, geometry in views:
        own, tensor = geometry.shape, View(buffer, geometry).expression()
        tensor = tensor and buffer.reader.cast(tensor, dtype)
        is_alike = (buffer.device, len(own)) == (first.device, len(shape))
        is_aligned = (own[:axis], own[axis + 1 :]) == (shape[:axis], shape[axis + 1 :])
        if not (is_alike and is_aligned and tensor):
            return None
        found.append(tensor)
    whole = concatenate(found, axis)
    reader = reduce(joint_reader, dict.fromkeys(buffer.reader for buffer, _ in views))
    buffer = Buffer(reader, first.name, whole, dtype, first.device)
    return View(buffer, Geometry(whole.shape, dense_strides(whole.shape), 0))


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return contiguous_strides(tuple(max(n, 1) for n in shape) if 0 in shape else shape, 1)


def _geometry_of(meta: torch.Tensor) -> Geometry:
    return Geometry(tuple(meta.shape), meta.stride(), int(meta.storage_offset()))


def _is_channels_last(geometry: Geometry) -> bool:
    """Whether torch may take it for that: the stride of the channels is the smallest."""
    shape, strides, _ = geometry
    return len(shape) in (4, 5) and strides[1] * shape[1] <= strides[-1]


def _unsqueeze(view: View, axis: int) -> View:
    shape, strides, offset = view.geometry
    at = axis % (len(shape) + 1)
    stride = shape[at] * strides[at] if at < len(shape) else 1
    geometry = Geometry(
        (*shape[:at], 1, *shape[at:]), (*strides[:at], stride, *strides[at:]), offset
    )
    return View(view.buffer, geometry)
