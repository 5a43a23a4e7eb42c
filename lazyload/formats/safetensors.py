"""The safetensors format: a length, a JSON header, and the tensors without gaps."""

from __future__ import annotations

import json
from typing import Any, Mapping

from lazyload.core.dtypes import DTYPES, PACKED_FLOAT4, DType
from lazyload.core.expression import Expression, views_of
from lazyload.core.limits import MAX_HEADER_BYTES, MAX_TENSORS
from lazyload.core.manifest import Record, Shape, Source, Stored
from lazyload.errors import CheckpointError, cut_off, damaged, past_limit
from lazyload.formats.stamp import METADATA_KEY, Stamp, parse_stamp
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.unpickler import check_size, is_shape
from lazyload.storage.reader import Reader, cut

LENGTH_BYTES = 8
_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


def recognises(head: bytes) -> bool:
    is_text = head[:LENGTH_BYTES].decode("latin-1").expandtabs().replace("\n", "").isprintable()
    return not is_text and head[LENGTH_BYTES:].lstrip().startswith(b"{")


def read(reader: Reader) -> TensorFile:
    source = reader.source
    header, start = _read_header(reader)
    annotations = header.pop("__metadata__", None) or {}
    if not isinstance(annotations, dict):
        raise damaged(source.name, "its __metadata__ is not a JSON object")
    stamp_text = annotations.pop(METADATA_KEY, None)
    stamp = None if stamp_text is None else parse_stamp(source.name, stamp_text)

    tensors, geometries = {}, {}
    for name, entry in header.items():
        try:
            described = entry["dtype"], *entry["shape"]
            if described not in geometries:
                geometries[described] = _measure(source, name, entry)
            dtype, shape, nbytes = geometries[described]
            begin, end = entry["data_offsets"]
            fits = type(begin) is int and begin >= 0 and end - begin == nbytes
        except (KeyError, TypeError, ValueError, OverflowError):
            raise damaged(source.name, f"the header's entry for {name!r} is invalid") from None
        if not fits:
            raise damaged(source.name, f"the data_offsets of {name!r} do not match its shape")
        crc = stamp.crcs.get(name) if stamp else None
        record = _new(Record, (source, start + begin, nbytes, crc))
        tensors[name] = _new(Stored, (dtype, shape, nbytes, record, 0, None, 0))
    _check_tiling(source, tensors, start)
    records = [tensor.record for tensor in tensors.values()]
    payload = _as_converted(tensors, stamp) if stamp else tensors
    return TensorFile(source, payload, records, stamp and stamp.of_conversion, annotations)


def read_tail(reader: Reader, offset: int) -> dict[str, Stored]:
    """The tensors of a safetensors file that was written after other data."""
    source = reader.source
    with Reader(cut(source, source.name, offset, source.nbytes - offset)) as inner:
        tensors = read(inner).payload
    return {
        name: t._replace(record=t.record._replace(source=source, offset=offset + t.record.offset))
        for name, t in tensors.items()
    }


def _read_header(reader: Reader) -> tuple[dict[str, Any], int]:
    name = reader.source.name
    nbytes = int.from_bytes(reader.read_at(0, LENGTH_BYTES), "little")
    if nbytes > MAX_HEADER_BYTES:
        limit = f"the format's limit is {MAX_HEADER_BYTES:,}"
        raise damaged(name, f"its header length of {nbytes:,} bytes is too large ({limit})")
    data = reader.read_exactly(LENGTH_BYTES, nbytes, "its header")
    # An entry opens three brackets, and a stamp up to three more.
    if nbytes > MAX_TENSORS and (
        data.count(b'"data_offsets"') > MAX_TENSORS
        or data.count(b"{") + data.count(b"[") > 6 * MAX_TENSORS
    ):
        raise past_limit(name, f"it holds more than {MAX_TENSORS:,} tensors")
    try:
        return json.loads(data), LENGTH_BYTES + nbytes
    except (ValueError, RecursionError) as error:
        raise damaged(name, f"its header is not valid JSON ({error})") from None


def _measure(source: Source, name: str, entry: dict[str, Any]) -> tuple[DType, Shape, int]:
    dtype, shape = _DTYPES.get(entry["dtype"]), tuple(entry["shape"])
    if dtype is None:
        raise CheckpointError(
            f"{source.name}: {name!r} has the dtype {entry['dtype']!r:.40}, which has no "
            "counterpart in torch that lazyload knows."
        )
    if not is_shape(shape) or (dtype is PACKED_FLOAT4 and (not shape or shape[-1] % 2)):
        raise ValueError
    if dtype is PACKED_FLOAT4:  # torch counts pairs
        shape = (*shape[:-1], shape[-1] // 2)
    return dtype, shape, check_size(source.name, shape, dtype)


def _check_tiling(source: Source, tensors: dict[str, Stored], end: int) -> None:
    spans = sorted(
        [(tensor.record.offset, tensor.nbytes, name) for name, tensor in tensors.items()]
    )
    for offset, nbytes, name in spans:
        if offset < end:
            raise damaged(source.name, f"the data_offsets of {name!r} overlap another tensor's")
        if offset > end:
            fault = "leave a gap before it, so some tensor's are out of range"
            raise damaged(source.name, f"the data_offsets of {name!r} {fault}")
        end += nbytes
    if end > source.nbytes:
        raise cut_off(source.name, f"it has {source.nbytes:,} of its {end:,} bytes")
    if end < source.nbytes:
        raise damaged(source.name, f"{source.nbytes - end:,} bytes follow its last tensor")


def _as_converted(tensors: dict[str, Stored], stamp: Stamp) -> dict[str, Expression]:
    """Restores the order of the names, and the ties, which the format itself can't hold."""
    restored = {name: tensors[name] for name in (*stamp.crcs, *tensors) if name in tensors}
    return restore_ties(restored, stamp.ties)


def restore_ties(
    tensors: Mapping[str, Expression], ties: Mapping[str, str]
) -> dict[str, Expression]:
    restored = dict(tensors)
    for name, first in ties.items():
        a, b = tensors.get(name), tensors.get(first)
        if a and b and _fingerprint(a) == _fingerprint(b):
            restored[name] = b
    return restored


def _fingerprint(tensor: Expression) -> object:
    return tensor.dtype, tensor.shape, [view.record.crc for view in views_of(tensor)]
