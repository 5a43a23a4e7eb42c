"""The storages of a torch.save file, for those who let torch itself unpickle it.

A storage is *ordinary* if only plain tensors and Parameters use it, and these lie only in dicts,
lists and tuples. No code sees its values while the file is unpickled, so it can stay unread.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple

from lazyload.core.dtypes import UINT8, DType
from lazyload.core.manifest import Record, Source, Stored
from lazyload.errors import CheckpointError, damaged
from lazyload.formats import HEAD_BYTES, torch_legacy, torch_zip
from lazyload.formats.opaque import Opaque
from lazyload.formats.tree import SCALARS, key_text
from lazyload.formats.unpickler import Unpickler, is_shape
from lazyload.storage.reader import Reader

TYPED, UNTYPED = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"


class NotStreamable(CheckpointError):
    """The file may be good, but only its own library reads it exactly."""


@dataclass(eq=False)
class SavedStorage:
    record: Record
    dtype: DType  # of its tensors
    name: str = ""  # of its first tensor
    uses: int = 0
    ordinary_uses: int = 0

    @property
    def is_ordinary(self) -> bool:
        return self.uses == self.ordinary_uses

    def as_tensor(self) -> Stored:
        nbytes = self.record.nbytes
        dtype = UINT8 if nbytes % self.dtype.itemsize else self.dtype
        return Stored(dtype, (nbytes // dtype.itemsize,), nbytes, self.record)


class SavedFile(NamedTuple):
    storages: dict[str, SavedStorage]  # by key, in the order in which the pickle names them
    legacy_head: bytes | None  # the file in the legacy format, with no storages for torch to read


def read_storages(source: Source) -> SavedFile:
    with Reader(source) as reader:
        head = reader.read(HEAD_BYTES)
        if torch_legacy.recognises(head):
            pickles, records = torch_legacy.locate(reader)
            storages = _classify(source.name, pickles[3], records)
            return SavedFile(storages, b"".join([*pickles[:4], pickle.dumps([], 2)]))
        if not torch_zip.recognises(head):
            raise NotStreamable("it is in neither of torch.save's present formats")
        archive = torch_zip.Archive(reader, 0, source.nbytes)
        if archive.has("constants.pkl"):
            raise NotStreamable("it is a TorchScript program")
        if archive.has("byteorder") and archive.read("byteorder") != b"little":
            raise NotStreamable("it is big-endian")
        return SavedFile(_classify(source.name, archive.read("data.pkl"), archive.storages()), None)


class _StorageUnpickler(Unpickler):
    """Every global but a dtype is an `Opaque`, so that the tree shows who is given what."""

    def __init__(self, name: str, data: bytes, records: Mapping[str, Record]) -> None:
        super().__init__(name, data)
        self._records = records
        self.storages: dict[str, SavedStorage] = {}

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":
            return identity[1]
        _, dtype, key, _, count, *view = identity
        record = self._records.get(key)
        if type(dtype) is not DType:
            raise NotStreamable("one of its storages is of an unknown kind")
        if record is None:
            raise damaged(self._name, f"the record of storage {key!r:.200} is missing")
        if type(count) is not int or count * dtype.itemsize != record.nbytes:
            raise damaged(self._name, f"the size of storage {key!r:.200} does not match its pickle")
        storage = self.storages.setdefault(key, SavedStorage(record, dtype))
        storage.uses += 1
        return _Use(storage, dtype if not any(view) else None)

    def _stand_in(self, label: str) -> Any:
        found = super()._stand_in(label)
        return found if type(found) is DType else type("Opaque", (_Object,), {"label": label})


class _Object(Opaque):
    def __call__(self, *arguments: Any) -> Opaque:
        return _Object(self, *arguments)


@dataclass(frozen=True, eq=False)
class _Use:
    """One mention of a storage in the pickle."""

    storage: SavedStorage
    dtype: DType | None  # None for a view of a storage, as torch had before 0.4

    def __setstate__(self, _: object) -> None:
        raise ValueError("a storage is given a state")


def _classify(name: str, data: bytes, records: Mapping[str, Record]) -> dict[str, SavedStorage]:
    unpickler = _StorageUnpickler(name, data, records)
    pending, seen = [("", unpickler.load())], set()
    hidden: list[Any] = []  # whatever is not reached through ordinary containers alone
    while pending:
        path, value = pending.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        prefix = f"{path[:200]}." if path else ""
        label = value.label if isinstance(value, Opaque) else ""
        if label == "collections.OrderedDict":
            hidden.append(value.state)
            pending.append((path, value.arguments))  # Python 2 passed the items here
            value = value.entries
        if type(value) is dict:
            hidden += value
            pending += [(prefix + key_text(key), item) for key, item in reversed(value.items())]
        elif type(value) in (list, tuple):
            pending += [(f"{prefix}{index}", item) for index, item in enumerate(value)][::-1]
        elif not (label and _claim(path, value, hidden, seen)):
            hidden.append(value)
    _disclaim(hidden)
    return unpickler.storages


def _claim(path: str, tensor: Opaque, hidden: list[Any], seen: set[int]) -> bool:
    """Counts a tensor's use of its storage as ordinary, if it is."""
    label, given, attributes = tensor.label, tensor.arguments, [tensor.state]
    if label in PARAMETERS and len(given) >= 3 and isinstance(given[0], Opaque):
        attributes += given[2:]
        label, given = given[0].label, given[0].arguments
    elif label == WITH_ATTRIBUTES and len(given) == 4 and type(given[2]) is tuple:
        if getattr(given[1], "label", "") != "torch.Tensor":
            return False
        attributes.append(given[3])
        label, given = getattr(given[0], "label", ""), given[2]
    # A further argument has the bits of a conjugate or a negative view.
    if len(given) != {TYPED: 6, UNTYPED: 7}.get(label) or type(given[0]) is not _Use:
        return False
    use, offset, shape, strides, _, hooks = given[:6]
    storage, dtype = use.storage, given[6] if label == UNTYPED else use.dtype
    if tensor.state is not None or getattr(hooks, "entries", hooks) or id(use) in seen:
        return False
    if type(dtype) is not DType or (storage.name and dtype is not storage.dtype):
        return False
    if not (is_shape(shape) and is_shape(strides) and is_shape((offset,))):
        return False
    reach = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
    if storage.record.nbytes % dtype.itemsize or (
        0 not in shape and reach * dtype.itemsize > storage.record.nbytes
    ):
        return False
    seen.add(id(use))
    hidden += attributes
    storage.dtype, storage.name = dtype, storage.name or path or "tensor"
    storage.ordinary_uses += 1
    return True


def _disclaim(pending: list[Any]) -> None:
    """A tensor in an ordinary container may also have been given to an object."""
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is _Use:
            value.storage.uses += 1
        elif isinstance(value, Opaque):
            pending += (value.arguments, value.state, value.entries, value.members)
        elif isinstance(value, dict):
            pending += (*value, *value.values())
        elif isinstance(value, (list, tuple, set, frozenset)):
            pending += value
