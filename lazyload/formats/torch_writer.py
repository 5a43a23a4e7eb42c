"""Lays out a torch.save archive that torch 1.12 and later open."""

from __future__ import annotations

import struct
import zlib
from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.formats.pickler import TensorRef, dumps, ordered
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
        self,
        tensors: Mapping[str, Expression],
        stamp: Stamp,
        metadata: Mapping[str, str],
        payload: Any = ...,
    ) -> None:
        """`payload` refers to the tensors by name. By default it is as DeepSpeed's."""
        super().__init__(tensors, stamp, metadata)
        untied = (name for name in tensors if name not in stamp.ties)
        self._keys = {name: str(key) for key, name in enumerate(untied)}
        if payload is ...:
            weights = ordered({name: TensorRef(name) for name in tensors})
            payload = {"module": weights, "mp_world_size": stamp.world_size}
        self._pickle = dumps(payload, lambda n: (self._keys[stamp.ties.get(n, n)], tensors[n]))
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
