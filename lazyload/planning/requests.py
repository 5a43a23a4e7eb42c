"""What a destination asks for. A rank, a model and an output file all ask in this one way."""

from __future__ import annotations

from enum import Enum
from typing import Iterable, NamedTuple

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Shape
from lazyload.core.views import Box
from lazyload.planning.specs import TensorSpec

_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


class Medium(Enum):
    HOST = "host memory"
    GPU = "the memory of an NVIDIA GPU"
    FILE = "a file"
    OPAQUE = "a tensor that only its own copy_ can write"


class Place(NamedTuple):
    """Where values will go. Its address is known only when the plan runs."""

    medium: Medium
    device: str = ""  # as torch names it
    byte_strides: Shape | None = None  # None: contiguous
    held_bytes: int = 0  # memory that it has already, or that is freed for it


class Request(NamedTuple):
    name: str  # of a spec
    dtype: DType
    place: Place
    box: Box | None = None  # None: all of it


def request_whole(specs: Iterable[TensorSpec], place: Place) -> list[Request]:
    return [_new(Request, (spec.name, spec.dtype, place, None)) for spec in specs]
