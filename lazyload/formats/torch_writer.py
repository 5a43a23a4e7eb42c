"""Lays out a torch.save archive of {"module": weights} that torch 1.12 and later open."""

from __future__ import annotations

import pickle
import struct
import zlib
from math import prod
from typing import Mapping

from lazyload.core.expression import Expression
from lazyload.core.manifest import Shape
from lazyload.core.strides import contiguous_strides
from lazyload.formats.stamp import ZIP_RECORD, Stamp
from lazyload.formats.writers import Writer
from lazyload.formats.zip_directory import IN_ZIP64

FOLDER = "archive/"
ALIGNMENT = 64  # as torch's own, which torch.load(mmap=True) relies on
ZIP64_VERSION = 45
DOS_EPOCH = 0x21  # 1 January 1980, so that the same input gives the same file


class TorchWriter(Writer):
    """zipfile can't be used: it must see each record's bytes, and these go through the engine."""

    def __init__(
        self, tensors: Mapping[str, Expression], stamp: Stamp, metadata: Mapping[str, str]
    ) -> None:
        super().__init__(tensors, stamp, metadata)
        untied = (name for name in tensors if name not in stamp.ties)
        self._keys = {name: str(key) for key, name in enumerate(untied)}
        self._pickle = self._make_pickle()
        frame = self.frame({})
        self.nbytes = frame[-1][0] + len(frame[-1][1])

    def frame(self, crcs: Mapping[str, int]) -> list[tuple[int, bytes]]:
        small = {
            "version": b"3\n",
            "byteorder": b"little",
            ZIP_RECORD: self._stamp_text(crcs).encode(),
        }
        records = [("data.pkl", "", self._pickle)]
        records += [(f"data/{key}", name, b"") for name, key in self._keys.items()]
        records += [(record, "", data) for record, data in small.items()]

        frame, directory, end, self.offsets = [], [], 0, {}
        for record, tensor, data in records:
            is_tensor = record.startswith("data/")
            nbytes = self.tensors[tensor].nbytes if is_tensor else len(data)
            crc = crcs.get(tensor, 0) if is_tensor else zlib.crc32(data)
            local, central = _headers((FOLDER + record).encode(), end, nbytes, crc)
            frame.append((end, local + data))
            directory.append(central)
            if is_tensor:
                self.offsets[tensor] = end + len(local)
            end += len(local) + nbytes
        return [*frame, (end, _directory(directory, end))]

    def _make_pickle(self) -> bytes:
        """By hand, because a Pickler would have to import torch to name its functions."""
        no_hooks = _call("collections", "OrderedDict")
        parts = [pickle.PROTO, b"\x02", pickle.EMPTY_DICT, _text("module"), no_hooks]
        for name, (dtype, shape, nbytes, *_) in self.tensors.items():
            key = self._keys[self.stamp.ties.get(name, name)]
            typed = bool(dtype.storage)
            storage = _tuple(
                _text("storage"),
                _global("torch", dtype.storage)
                if typed
                else _global("torch.storage", "UntypedStorage"),
                _text(key),
                _text("cpu"),
                _integer(prod(shape) if typed else nbytes),
            )
            tensor = _call(
                "torch._utils",
                "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3",
                storage + pickle.BINPERSID,
                _integer(0),
                _integers(shape),
                _integers(contiguous_strides(shape, 1)),
                pickle.NEWFALSE,
                no_hooks,
                b"" if typed else _global("torch", dtype.name),
            )
            parts += (_text(name), tensor, pickle.SETITEM)
        degree = _text("mp_world_size") + _integer(self.stamp.world_size)
        return b"".join((*parts, pickle.SETITEM, degree, pickle.SETITEM, pickle.STOP))


def _headers(name: bytes, offset: int, nbytes: int, crc: int) -> tuple[bytes, bytes]:
    """A record's local header, and its entry in the directory."""
    is_large = nbytes >= IN_ZIP64
    sizes = [nbytes, nbytes] if is_large else []
    stated = IN_ZIP64 if is_large else nbytes
    common = struct.pack(
        "<5H3IH", ZIP64_VERSION, 0, 0, 0, DOS_EPOCH, crc, stated, stated, len(name)
    )

    extra = _zip64_field(sizes)
    padding = -(offset + 30 + len(name) + len(extra) + 4) % ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    local = b"PK\x03\x04" + common + struct.pack("<H", len(extra)) + name + extra

    extra = _zip64_field([*sizes, offset] if offset >= IN_ZIP64 else sizes)
    tail = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, min(offset, IN_ZIP64))
    return local, b"PK\x01\x02" + struct.pack("<H", ZIP64_VERSION) + common + tail + name + extra


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _directory(entries: list[bytes], offset: int) -> bytes:
    listed, count = b"".join(entries), len(entries)
    versions = (ZIP64_VERSION, ZIP64_VERSION)
    short = (min(count, 0xFFFF), min(count, 0xFFFF), len(listed), min(offset, IN_ZIP64))
    return b"".join(
        (
            listed,
            struct.pack(
                "<4sQ2H2I4Q", b"PK\x06\x06", 44, *versions, 0, 0, count, count, len(listed), offset
            ),
            struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + len(listed), 1),
            struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, *short, 0),
        )
    )


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    if value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def _integers(values: Shape) -> bytes:
    return _tuple(*map(_integer, values))


def _tuple(*items: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, pickle.TUPLE))


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(*arguments) + pickle.REDUCE
