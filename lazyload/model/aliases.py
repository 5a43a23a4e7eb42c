"""Buffers that view a loaded tensor, and must follow it when it gets new memory."""

from __future__ import annotations

from typing import Iterable, NamedTuple

import torch

from lazyload.core.manifest import Shape
from lazyload.model.tensors import ModelTensor
from lazyload.runtime.memory import reach, storage_id


class Alias(NamedTuple):
    """In elements of `base`, whose strides its new memory keeps."""

    base: ModelTensor
    shape: Shape
    strides: Shape
    offset: int

    def view(self) -> torch.Tensor:
        return self.base.tensor.data.as_strided(self.shape, self.strides, self.offset)


def find_aliases(
    unloaded: Iterable[ModelTensor], replaced: Iterable[ModelTensor]
) -> dict[ModelTensor, Alias | None]:
    """None for a view that can't be taken again: of another dtype, or of several tensors."""
    by_storage: dict[int, list[ModelTensor]] = {}
    for entry in unloaded:
        by_storage.setdefault(_storage_id(entry), []).append(entry)
    aliases: dict[ModelTensor, Alias | None] = {}
    for base in replaced if by_storage else ():
        for entry in by_storage.get(_storage_id(base), ()):
            (begin, end), (base_begin, base_end) = _span(entry.tensor), _span(base.tensor)
            if max(begin, base_begin) >= min(end, base_end):
                continue
            view, whole = entry.tensor, base.tensor
            is_inside = base_begin <= begin and end <= base_end and reach(whole) == whole.numel()
            offset = int(view.storage_offset() - whole.storage_offset())
            alias = Alias(base, tuple(view.shape), view.stride(), offset)
            aliases[entry] = alias if is_inside and view.dtype is whole.dtype else None
    return aliases


def _storage_id(entry: ModelTensor) -> int:
    return id(entry) if entry.fault or entry.is_untied else storage_id(entry.tensor)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    first, itemsize = int(tensor.storage_offset()), tensor.element_size()
    return first * itemsize, (first + reach(tensor)) * itemsize
