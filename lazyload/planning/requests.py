"""What a destination asks for. A rank, a model, a lazy tensor and a file all ask in this way."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from typing import Iterable, Mapping, NamedTuple, Sequence

from lazyload.core.expression import Expression, Quantized, is_stored, operands_of
from lazyload.core.manifest import Shape, Stored
from lazyload.planning.specs import TensorSpec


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


HOST = Place(Medium.HOST, "cpu")


class Request(NamedTuple):
    name: str  # for messages
    tensor: Expression  # cropped and cast to what the place takes
    place: Place


@dataclass(frozen=True)
class Plan:
    requests: Sequence[Request]
    allocations: Mapping[str, Sequence[int]]  # the bytes that each device must give, one by one
    read_bytes: int


def request_whole(specs: Iterable[TensorSpec], place: Place) -> list[Request]:
    return [Request(name, tensor, place) for name, tensor in specs]


def plan_reads(requests: Sequence[Request], other_needs: Iterable[tuple[str, int]] = ()) -> Plan:
    """`other_needs` are bytes by device that the destination takes besides its requests."""
    allocations: dict[str, list[int]] = defaultdict(list)
    weights: set[Expression] = set()  # each is read once for all that quantization makes of it
    read_bytes = 0
    for _, tensor, (_, device, _, held_bytes) in requests:
        nbytes = tensor.nbytes
        allocations[device].append(nbytes - held_bytes if nbytes > held_bytes else 0)
        if type(tensor) is Stored:
            read_bytes += nbytes
        elif type(tensor) is Quantized:
            weights.add(tensor.source)
        else:
            read_bytes += _read_bytes(tensor)
    for device, nbytes in other_needs:
        allocations[device].append(nbytes)
    return Plan(requests, dict(allocations), read_bytes + sum(map(_read_bytes, weights)))


def _read_bytes(tensor: Expression) -> int:
    return tensor.nbytes if is_stored(tensor) else sum(map(_read_bytes, operands_of(tensor)))
