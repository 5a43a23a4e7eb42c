"""torch.save's format before 1.6: five pickles, then each storage's length and bytes.

The bytes are little-endian whatever machine wrote them, and have no checksums.
"""

from __future__ import annotations

from itertools import accumulate

from lazyload.core.limits import KIB, MAX_INDEX_BYTES
from lazyload.core.manifest import Record
from lazyload.errors import cut_off, damaged
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.unpickler import Unpickler, pickle_length
from lazyload.storage.reader import Reader

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
MAGIC = MAGIC_NUMBER.to_bytes(10, "little")
MAGIC_AS_TEXT = b"L%dL\n." % MAGIC_NUMBER  # before pickle protocol 2
FIRST_READ_BYTES = 4 * KIB
LENGTH_BYTES = 8


def recognises(head: bytes) -> bool:
    return (head.startswith(b"\x80") and MAGIC in head[:32]) or head.startswith(MAGIC_AS_TEXT)


def read(reader: Reader) -> TensorFile:
    pickles, records = locate(reader)
    unpickler = Unpickler(reader.source.name, pickles[3], lambda key, _: records.get(key))
    payload = unpickler.load()
    return TensorFile(reader.source, payload, list(records.values()), damage=unpickler.damage)


def locate(reader: Reader) -> tuple[list[bytes], dict[str, Record]]:
    """The five pickles, and each storage by its key."""
    source, pickles, offset = reader.source, [], 0
    for _ in ("magic", "version", "machine", "payload", "keys"):
        pickles.append(read_pickle(reader, offset))
        offset += len(pickles[-1])

    # Where a storage lies depends on the sizes of all others, which only the payload tells.
    sizes: dict[str, int] = {}

    def note_size(key: str, nbytes: int) -> None:
        sizes.setdefault(key, nbytes)

    Unpickler(source.name, pickles[3], note_size).load()
    keys = Unpickler(source.name, pickles[4]).load()
    if type(keys) is not list or not all(type(key) is str and key in sizes for key in keys):
        raise damaged(source.name, "its list of storages does not match its pickle")

    starts = accumulate((LENGTH_BYTES + sizes[key] for key in keys[:-1]), initial=offset)
    reader.expect(list(starts), LENGTH_BYTES)
    records = {}
    for key in keys:
        nbytes = sizes[key]
        count = int.from_bytes(reader.read_exactly(offset, LENGTH_BYTES, "its storages"), "little")
        if nbytes not in (count, 2 * count, 4 * count, 8 * count, 16 * count):
            raise damaged(source.name, f"the length of storage {key!r} does not match its pickle")
        records[key] = Record(source, offset + LENGTH_BYTES, nbytes, None)
        offset += LENGTH_BYTES + nbytes
    if offset > source.nbytes:
        raise cut_off(source.name, f"it has {source.nbytes:,} of its {offset:,} bytes")
    return pickles, records


def read_pickle(reader: Reader, offset: int) -> bytes:
    nbytes = FIRST_READ_BYTES
    while True:
        data = reader.read_at(offset, nbytes)
        length = pickle_length(reader.source.name, data)
        if length:
            return data[:length]
        if len(data) < nbytes:
            raise cut_off(reader.source.name, "its pickle ends early")
        # One byte past the limit makes the reader refuse.
        nbytes = max(min(2 * nbytes, MAX_INDEX_BYTES), nbytes + 1)
