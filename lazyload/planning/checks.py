"""Which checksums a load can check."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from lazyload.core.expression import Expression, Quantized, views_of
from lazyload.core.limits import KIB
from lazyload.core.manifest import Memory, Record, Stored
from lazyload.core.strides import span_bytes

# A record is read whole, for its checksum, if at most this share of it is not wanted.
MAX_GAP_SHARE = 1 / 8
READ_THROUGH_BYTES = 4 * KIB  # kDiskGaps in csrc/schedule.hpp


class Checks(NamedTuple):
    records: list[Record]  # those to checksum
    bytes_without_crc: int
    bytes_in_part: int  # of records that are not read whole


def plan_checks(tensors: Iterable[Expression]) -> Checks:
    wanted: dict[Record, int] = {}
    without_crc = 0
    weights: set[Expression] = set()  # each is read once for all that quantization makes of it
    for tensor in tensors:
        if type(tensor) is Quantized:
            if tensor.source in weights:
                continue
            weights.add(tensor.source)
        for view in (tensor,) if type(tensor) is Stored else views_of(tensor):
            record = view.record
            if record.crc is None:
                without_crc += 0 if type(record.source) is Memory else view.nbytes
            elif view.nbytes:
                touched = view.nbytes if view.byte_strides is None else _touched_bytes(view)
                wanted[record] = wanted.get(record, 0) + touched
    whole = [record for record, nbytes in wanted.items() if is_nearly_whole(record, nbytes)]
    in_part = sum(wanted.values()) - sum(map(wanted.__getitem__, whole))
    return Checks(whole, without_crc, in_part)


def is_nearly_whole(record: Record, nbytes: int) -> bool:
    return nbytes >= (1 - MAX_GAP_SHARE) * record.nbytes


def _touched_bytes(view: Stored) -> int:
    """What a strided view takes from the file, with the gaps that are not worth skipping."""
    run, count = view.dtype.itemsize, 1
    for stride, length in sorted(zip(view.byte_strides or (), view.shape)):
        if count == 1 and stride <= run + READ_THROUGH_BYTES:
            run += (length - 1) * stride
        else:
            count *= length
    return min(run * count, span_bytes(view))
