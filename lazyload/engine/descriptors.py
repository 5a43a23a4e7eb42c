"""Requests as the engine's descriptors: the 64-bit words of csrc/copy.hpp and csrc/matrix.hpp."""

from __future__ import annotations

from array import array
from itertools import zip_longest
from typing import Iterable, Iterator, Mapping, Sequence

from lazyload.core.dtypes import DTYPES, DType
from lazyload.core.expression import (
    Cast,
    Expression,
    Quantized,
    Quantizer,
    stored_pieces,
)
from lazyload.core.manifest import NEGATE, AnySource, Stored
from lazyload.core.strides import strides_of
from lazyload.errors import CheckpointError
from lazyload.planning.copies import copies_of
from lazyload.planning.requests import Request

# The engine's address of each source's first byte.
Bases = Mapping[AnySource, int]

# A run takes about 200 bytes a copy, so many are given in several.
MAX_BATCH_WORDS = 6 * 16_384
_FLOAT_TYPES = {
    DTYPES[n]: code for code, n in enumerate(("float16", "bfloat16", "float32", "float64"), 1)
}
_COMPLEX_TYPE = 5  # `Type` in csrc/kernels/kernels.hpp
_CODES = ("signed8", "signed4", "offset8", "offset4", "float8")  # `Code`, likewise


def pack(words: Iterable[int]) -> bytes:
    return array("Q", words).tobytes()


def pairs(packed: bytes) -> Iterator[tuple[int, int]]:
    words = iter(array("Q", packed))
    return zip(words, words)


def describe_copies(
    requests: Sequence[Request], addresses: Sequence[int], bases: Bases
) -> Iterator[tuple[bytes, bool]]:
    """In batches, each with whether it is the last. A request's tag is its index."""
    words: list[int] = []
    for tag, (_, tensor, place) in enumerate(requests):
        if len(words) >= MAX_BATCH_WORDS:
            yield pack(words), False
            words = []
        dtype, to, to_bytes, strides = (
            tensor.dtype,
            addresses[tag],
            tensor.nbytes,
            place.byte_strides,
        )
        view = tensor.source if type(tensor) is Cast else tensor
        if type(view) is Stored and not (view.byte_strides or strides):
            kind = 0 if view is tensor and not view.fixes else _transform(view, dtype, tag)
            source, offset, _, _ = view.record
            words += (
                bases[source] + offset + view.offset_bytes,
                to,
                to_bytes,
                0,
                view.nbytes,
                kind,
            )
            continue
        if strides:
            to_bytes = dtype.itemsize + sum((n - 1) * s for n, s in zip(tensor.shape, strides))
        for view, offset, run, axes in copies_of(tensor, strides):
            kind = len(axes) | _transform(view, dtype, tag)
            words += (_start(view, bases), to, to_bytes, offset, run, kind, *sum(axes, ()))
    yield pack(words), True


def describe_matrices(requests: Sequence[Request], addresses: Sequence[int], bases: Bases) -> bytes:
    """One read of a weight serves a request for each of its results. Its tag is the first's."""
    wanted: dict[tuple[Expression, Quantizer], list[list[int]]] = {}
    for index, (_, tensor, _) in enumerate(requests):
        assert isinstance(tensor, Quantized)
        results = tensor.quantizer.results
        by_result = wanted.setdefault((tensor.source, tensor.quantizer), [[] for _ in results])
        by_result[results.index(tensor.result)].append(index)
    words: list[int] = []
    for (weight, quantizer), by_result in wanted.items():
        dtype, pieces = arithmetic_dtype(weight), list(stored_pieces(weight))
        for served in zip_longest(*by_result):
            tag = next(index for index in served if index is not None)
            to = [0 if index is None else addresses[index] for index in served]
            words += (*_matrix(weight, quantizer), *to, tag, len(pieces))
            for (row, column), view in pieces:
                rows, columns = view.shape
                words += (_start(view, bases), row, rows, column, columns, *strides_of(view))
                words.append(_transform(view, dtype, tag))
    return pack(words)


def describe_block(weight: Expression, quantizer: Quantizer, addresses: Sequence[int]) -> bytes:
    """For a weight that is in memory already. Each result has an address, or 0."""
    return pack((*_matrix(weight, quantizer), *addresses, 0, 0))


def arithmetic_dtype(weight: Expression) -> DType:
    """The one that a weight is quantized from."""
    return weight.dtype if weight.dtype.itemsize <= 4 else DTYPES["float32"]


def _matrix(weight: Expression, quantizer: Quantizer) -> tuple[int, ...]:
    (rows, columns), (group_rows, group_columns) = weight.shape, quantizer.group
    kind = _FLOAT_TYPES[arithmetic_dtype(weight)], _CODES.index(quantizer.code)
    return rows, columns, *kind, group_rows, min(group_columns, columns)


def _start(view: Stored, bases: Bases) -> int:
    return bases[view.record.source] + view.record.offset + view.offset_bytes


def _transform(view: Stored, to: DType, tag: int) -> int:
    dtype = view.dtype
    if view.fixes & NEGATE and dtype.kind == "raw":
        raise CheckpointError(f"{view.record.source.name} negates {dtype}, which torch can't.")
    other = _COMPLEX_TYPE if dtype.kind == "complex" else 0
    types = _FLOAT_TYPES.get(dtype, other) | _FLOAT_TYPES.get(to, other) << 4
    return (types | view.fixes << 8 | dtype.itemsize << 12 | tag << 24) << 8
