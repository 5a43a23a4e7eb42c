"""torch.save's zip format: <folder>/data.pkl, and each storage in <folder>/data/<key>."""

from __future__ import annotations

import struct
import zlib

from lazyload.core.limits import MAX_INDEX_BYTES
from lazyload.core.manifest import BYTESWAP, Inflated, Record
from lazyload.core.text import listing, size
from lazyload.errors import CheckpointError, cut_off, damaged, past_limit
from lazyload.formats import torchscript
from lazyload.formats.inflate import Inflater
from lazyload.formats.stamp import ZIP_RECORD, parse_stamp
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.unpickler import Unpickler
from lazyload.formats.zip_directory import DEFLATED, STORED, read_directory
from lazyload.storage.reader import Reader, cut

SIGNATURE = b"PK\x03\x04"
MAX_DEFLATE_RATIO = 1032  # the most that the algorithm can reach
_LOCAL_HEADER = struct.Struct("<26xHH")


def recognises(head: bytes) -> bool:
    return head.startswith(SIGNATURE)


def read(reader: Reader) -> TensorFile:
    return read_embedded(reader, 0, reader.source.nbytes)


def read_embedded(reader: Reader, offset: int, nbytes: int) -> TensorFile:
    """An archive that may be only a part of its source."""
    archive = Archive(reader, offset, nbytes)
    name = reader.source.name
    order = archive.read("byteorder").strip() if archive.has("byteorder") else b"little"
    if order not in (b"little", b"big"):
        raise damaged(name, f"its byte order is {order[:20]!r}")
    records = archive.storages()
    fixes = BYTESWAP if order == b"big" else 0
    unpickler = Unpickler(name, archive.read("data.pkl"), lambda key, _: records.get(key), fixes)
    payload = unpickler.load()
    if archive.has(torchscript.MARK):
        torchscript.as_modules(name, payload, archive.read_code)
        records = {**records, **archive.records_beside_storages()}
    stamp = parse_stamp(name, archive.read(ZIP_RECORD)) if archive.has(ZIP_RECORD) else None
    stamp = stamp and stamp.of_conversion
    return TensorFile(reader.source, payload, list(records.values()), stamp, None, unpickler.damage)


class Archive:
    def __init__(self, reader: Reader, offset: int, nbytes: int) -> None:
        self._reader, self._name = reader, reader.source.name
        self._begin, self._end = offset, offset + nbytes
        with Reader(cut(reader.source, self._name, offset, nbytes)) as inner:
            self._entries = read_directory(inner)
        self._folder = self._find_folder()

    def has(self, name: str) -> bool:
        return self._folder + name in self._entries

    def read(self, name: str) -> bytes:
        ((source, offset, nbytes, crc),) = self._locate([self._folder + name])
        if nbytes > MAX_INDEX_BYTES:
            raise past_limit(self._name, f"its index {name} is larger than {size(MAX_INDEX_BYTES)}")
        if isinstance(source, Inflated):
            data = Inflater().read(source, 0, nbytes)
        else:
            data = self._reader.read_at(offset, nbytes)
        if crc is not None and zlib.crc32(data) != crc:
            raise damaged(self._name, f"its index {name} fails its CRC checksum")
        return data

    def read_code(self, name: str) -> str:
        return self.read(name).decode(errors="replace") if self.has(name) else ""

    def records_beside_storages(self) -> dict[str, Record]:
        paths = [path for path in self._entries if not path.startswith(f"{self._folder}data/")]
        return {path: record for path, record in zip(paths, self._locate(paths)) if record.nbytes}

    def storages(self) -> dict[str, Record]:
        prefix = f"{self._folder}data/"
        paths = [path for path in self._entries if path.startswith(prefix) and path != prefix]
        skip = len(prefix)
        return dict(zip([path[skip:] for path in paths], self._locate(paths)))

    def _find_folder(self) -> str:
        found = [name[:-8] for name in self._entries if name[-9:] in ("data.pkl", "/data.pkl")]
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{self._name} holds several checkpoints ({listing(found)}). Zip each alone."
            )
        raise CheckpointError(
            f"{self._name} is a zip archive of {listing(self._entries)}, and torch's index "
            "data.pkl is missing. If a checkpoint is inside, unzip it first."
        )

    def _locate(self, paths: list[str]) -> list[Record]:
        entries, source, records = [self._entries[path] for path in paths], self._reader.source, []
        starts = [self._begin + entry[4] for entry in entries]
        headers = self._reader.read_scattered(starts, _LOCAL_HEADER.size)
        for path, (method, crc, packed, nbytes, _), start, header in zip(
            paths, entries, starts, headers
        ):
            if len(header) < _LOCAL_HEADER.size or header[:4] != SIGNATURE:
                raise damaged(self._name, f"the zip header of {path!r} is missing")
            name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
            offset = start + _LOCAL_HEADER.size + name_bytes + extra_bytes
            if offset + packed > self._end:
                raise cut_off(self._name, f"it ends before the record {path!r} does")
            # torch writes a CRC of 0 when checksums are switched off.
            record = tuple.__new__(Record, (source, offset, nbytes, crc or None))
            is_plain = method == STORED and packed == nbytes
            records.append(record if is_plain else self._inflated(path, record, method, packed))
        return records

    def _inflated(self, path: str, record: Record, method: int, packed: int) -> Record:
        if method == DEFLATED and record.nbytes <= packed * MAX_DEFLATE_RATIO:
            name = f"{self._name} (record {path!r})"
            deflated = cut(self._reader.source, name, record.offset, packed)
            return record._replace(source=Inflated(name, record.nbytes, deflated), offset=0)
        if method in (STORED, DEFLATED):
            raise damaged(self._name, f"the record {path!r} claims an impossible size")
        raise CheckpointError(
            f"{self._name} is encrypted, or compressed by another method than deflate. Unzip it, "
            "and zip it again with `zip -r -0`."
        )
