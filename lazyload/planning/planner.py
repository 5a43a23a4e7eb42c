"""Requests to reads, before a byte is read or a tensor allocated. Pure."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Summed, Tensor
from lazyload.core.views import crop_any
from lazyload.planning.quantization import Scheme
from lazyload.planning.requests import Request
from lazyload.planning.route import is_direct
from lazyload.planning.specs import Quantizing, TensorSpec, TensorSpecs

_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


class Read(NamedTuple):
    """One tensor to read, cast to `dtype`, and then quantize if there is a `scheme`."""

    name: str
    tensor: Tensor
    dtype: DType
    scheme: Scheme | None
    # For each result, the index of the request that it serves; None if it is not wanted.
    serves: tuple[int | None, ...]
    is_direct: bool


@dataclass(frozen=True)
class Plan:
    requests: Sequence[Request]
    reads: Sequence[Read]
    allocations: Mapping[str, Sequence[int]]  # the bytes that each device must give, one by one

    @property
    def read_bytes(self) -> int:
        tensors = [read.tensor for read in self.reads]
        return sum([t.nbytes * len(t.terms) if type(t) is Summed else t.nbytes for t in tensors])


def plan_reads(
    specs: TensorSpecs, requests: Sequence[Request], other_needs: Iterable[tuple[str, int]] = ()
) -> Plan:
    """`other_needs` are bytes by device that the destination takes besides its requests."""
    reads: list[Read] = []
    allocations: dict[str, list[int]] = defaultdict(list)
    quantized: dict[Quantizing, list[tuple[TensorSpec, int]]] = defaultdict(list)
    for index, (name, dtype, place, box) in enumerate(requests):
        spec = specs[name]
        first_name, own_dtype, shape, nbytes, tensor, quantizing = spec
        if box is not None:
            if quantizing:
                raise ValueError(f"{name!r} is quantized on the way, so it comes only whole")
            tensor = crop_any(tensor, box)
            shape = tensor.shape
        if box is not None or dtype is not own_dtype:
            nbytes = prod(shape) * dtype.itemsize
        held_bytes = place.held_bytes
        allocations[place.device].append(nbytes - held_bytes if nbytes > held_bytes else 0)
        if quantizing:
            quantized[quantizing].append((spec, index))
        else:
            direct = is_direct(tensor, dtype, None, place)
            reads.append(_new(Read, (first_name, tensor, dtype, None, (index,), direct)))
    for quantizing, wanted in quantized.items():
        reads += _quantizing_reads(quantizing, wanted, requests)
    if quantized:
        reads.sort(key=lambda read: min(index for index in read.serves if index is not None))
    for device, nbytes in other_needs:
        allocations[device].append(nbytes)
    return Plan(requests, reads, dict(allocations))


def _quantizing_reads(
    how: Quantizing, wanted: list[tuple[TensorSpec, int]], requests: Sequence[Request]
) -> Iterator[Read]:
    """One read serves one request for each of a weight's results."""
    tensor = wanted[0][0].tensor
    by_result = [[index for spec, index in wanted if spec.name == n] for n in how.results]
    for serves in zip_longest(*by_result):
        direct = all(
            is_direct(tensor, how.dtype, how.scheme, requests[index].place)
            and requests[index].dtype is spec.dtype  # the engine does not cast what it quantized
            for spec, index in wanted
            if index in serves
        )
        yield Read(how.name, tensor, how.dtype, how.scheme, serves, direct)
