"""Frozen descriptions of where bytes lie, and of the stored tensors that they make up.

Values that exist once per tensor are named tuples, which are the cheapest to make and to hash.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, NamedTuple, Tuple, Union

from lazyload.core.dtypes import DType

Shape = Tuple[int, ...]

# What must still be done to a stored tensor's bytes to get its values.
BYTESWAP, CONJUGATE, NEGATE = 1, 2, 4


@dataclass(frozen=True)
class Extent:
    """A run of bytes in one file, and that file as it was found."""

    path: str
    offset: int
    nbytes: int
    file_bytes: int
    mtime_ns: int


@dataclass(frozen=True, eq=False)
class Source:
    """A file, or a member of a tar, which may lie across several of the tar's parts."""

    name: str
    nbytes: int
    extents: tuple[Extent, ...]


@dataclass(frozen=True, eq=False)
class Inflated:
    """What a deflated run of another source stands for."""

    name: str
    nbytes: int
    deflated: Source


@dataclass(frozen=True, eq=False)
class Inline:
    """Bytes that a pickle holds in an encoding of its own, as it does a numpy array's."""

    name: str
    nbytes: int
    data: bytes


@dataclass(frozen=True, eq=False)
class Memory:
    """A live tensor's bytes, which `locate` keeps alive.

    `locate(idle)` waits for the work that writes them, and says where they are then: (address,) on
    the host, (address, device, stream) on an NVIDIA GPU, or (read,) for `read(offset, nbytes)`.
    """

    name: str
    nbytes: int
    locate: Callable[[Callable[[], None]], tuple[object, ...]]


@dataclass(frozen=True, eq=False)
class Absent:
    """A shard that another process of the group holds. It can be planned with, but not read."""

    name: str
    nbytes: int


AnySource = Union[Source, Inflated, Inline, Memory, Absent]


class Record(NamedTuple):
    """The bytes that one checksum covers: a storage of torch, or a tensor of safetensors."""

    source: AnySource
    offset: int
    nbytes: int
    crc: int | None


class Stored(NamedTuple):
    """A view of one record. It is known to lie inside it."""

    dtype: DType
    shape: Shape
    nbytes: int
    record: Record
    offset_bytes: int = 0
    byte_strides: Shape | None = None  # None: contiguous
    fixes: int = 0
