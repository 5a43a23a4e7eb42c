"""numpy's pickled arrays, as tensors. numpy itself is not asked."""

from __future__ import annotations

import zlib
from contextlib import suppress
from math import prod

from lazyload.core.dtypes import DTYPES
from lazyload.core.manifest import BYTESWAP, Inline, Record, Stored
from lazyload.core.strides import contiguous_strides, unless_contiguous
from lazyload.formats.opaque import Opaque
from lazyload.formats.unpickler import check_size, is_shape

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_DTYPES = {
    "b1": DTYPES["bool"],
    **{
        f"{code}{dtype.itemsize}": dtype
        for code, kind in _KINDS.items()
        for dtype in DTYPES.values()
        if dtype.name == f"{kind}{8 * dtype.itemsize}"
    },
}


def is_array(value: Opaque) -> bool:
    return value.label.startswith("numpy.") and value.label.endswith(
        ("._reconstruct", "._frombuffer")
    )


def as_tensor(source_name: str, array: Opaque) -> Stored | None:
    """None for what torch has no dtype for, such as text and objects."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if array.label.endswith("._frombuffer"):
            data, described, shape, order = array.arguments
            is_fortran = order == "F"
        else:
            _, shape, described, is_fortran, data = array.state
        if isinstance(data, Opaque):  # bytes, in protocol 2
            data = data.arguments[0].encode("latin-1") if data.arguments else b""
        dtype = _DTYPES[described.arguments[0]]
        if not (is_shape(shape) and isinstance(data, (bytes, bytearray))):
            return None
        if check_size(source_name, shape, dtype) != len(data):
            return None
        strides = None
        if is_fortran and prod(shape):
            reverse = contiguous_strides(shape[::-1], dtype.itemsize)[::-1]
            strides = unless_contiguous(shape, reverse, dtype.itemsize)
        fixes = BYTESWAP if described.state[1] == ">" else 0
        record = Record(Inline(source_name, len(data), bytes(data)), 0, len(data), zlib.crc32(data))
        return Stored(dtype, shape, len(data), record, 0, strides, fixes)
    return None
