"""Lets torch.load unpickle a file, and gives it the storages.

So the arguments, the allowed classes, the warnings and every object are torch's own. A storage that
can be lazy is given without values, and its tensors are exchanged for lazy ones afterwards.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections import OrderedDict
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import TYPE_CHECKING, Any, Callable, Iterator

import torch

from lazyload import lazy
from lazyload.core import totals
from lazyload.core.collector import collector_paused
from lazyload.core.manifest import Source
from lazyload.core.patches import by_name, patch_of
from lazyload.core.text import log, name_tensors, printable, size
from lazyload.core.views import Geometry
from lazyload.errors import CheckpointError
from lazyload.lazy.buffer import Buffer
from lazyload.patching.storages import NotStreamable, SavedStorage, read_storages
from lazyload.patching.tensors import Tensors, empty_storage, lazy_tensor
from lazyload.runtime import devices, memory, torch_private
from lazyload.storage.held import HeldPath
from lazyload.storage.reader import Reader

if TYPE_CHECKING:
    from lazyload.api.options import Options

Restore = Callable[[Any, str], Any]  # torch's: puts a storage where map_location says
_HOOKS = ("zip_loader", "legacy_loader", "storage_restorer")
_META = torch.device("meta")
_DESCRIBING = frozenset(
    ("__class__", "cpu", "device", "element_size", "is_cuda", "is_sparse", "nbytes", "size")
)


class TorchFile:
    """For one call. It raises before any of the file's code runs, if it can't serve the file."""

    def __init__(self, source: Source, options: Options, is_open_ended: bool) -> None:
        endianness = getattr(torch.serialization, "get_default_load_endianness", lambda: None)()
        if sys.byteorder != "little" or getattr(endianness, "name", "") == "BIG":
            raise NotStreamable("torch would swap its bytes")
        self._hooks = [patch_of(*torch_private.place_of(name)) for name in _HOOKS]
        with collector_paused():
            self._source, (storages, self._legacy_head) = source, read_storages(source)
            self._saved: dict[str, SavedStorage] = {}  # by names that mean something to the user
            for key, saved in storages.items():
                is_new = saved.name and saved.name not in self._saved
                name = saved.name if is_new else f"{saved.name} (storage {key})".strip()
                self._saved[name] = saved
            self._names = dict(zip(storages, self._saved))
            stored = {name: saved.as_tensor() for name, saved in self._saved.items()}
            self._tensors = Tensors(stored, options, is_open_ended)
        self._tensors.reader.separates_slices = False  # after torch.load, views alias for good
        self._is_started, self._is_callable, self._is_usual_pickle = False, False, True
        self._coming: list[str] = []  # the keys of the storages that torch is about to restore
        self._restored: dict[str, Any] = {}
        self._buffers: dict[int, Buffer] = {}  # by the storages that stand for them
        self._tensors_due = 0  # how many of those storages' tensors are yet to be exchanged
        self._mapped: list[str] = []
        self._read: list[str] = []

    def load(self, torch_load: Callable[[Any], Any], file: Any) -> Any:
        """`torch_load` takes a path or a file object. `file` is left where torch would leave it."""
        path = self._source.extents[0].path
        is_whole_file = isinstance(path, HeldPath) and os.path.getsize(path) == self._source.nbytes
        zip_loader, legacy_loader, _ = self._hooks
        with SourceFile(self._source) as stream, zip_loader.applied(
            by_name(self._load_zip)
        ), legacy_loader.applied(by_name(self._load_legacy)):
            result = torch_load(str(path) if is_whole_file else stream)
        self._tensors.reader.check(self._mapped)
        if self._buffers:
            result = _Exchange(self._lazy_for).apply(result)
        if self._tensors_due:
            raise CheckpointError(
                f"{self._source.name}: torch did not build the tensors that the file describes. "
                "Some library may have altered torch's loader. Load this file without lazyload."
            )
        if hasattr(file, "seek"):
            records = [storage.record for storage in self._saved.values()]
            ends = [record.offset + record.nbytes for record in records]
            file.seek(max(ends, default=self._source.nbytes))
        self._report()
        return result

    def _load_zip(self, call: Any, given: dict[str, Any]) -> Any:
        if self._is_started or given.get("overall_storage") is not None:
            return call()  # an object loads a file of its own, or torch maps this one
        return self._unpickle(
            partial(call, zip_file=_Archive(given["zip_file"], self._coming)), given
        )

    def _load_legacy(self, call: Any, given: dict[str, Any]) -> Any:
        if self._is_started or self._legacy_head is None:
            return call()
        self._coming += reversed(self._names)
        return self._unpickle(partial(call, f=io.BytesIO(self._legacy_head)), given)

    def _unpickle(self, call: Callable[[], Any], given: dict[str, Any]) -> Any:
        self._is_started, self._is_callable = True, callable(given["map_location"])
        module = given["pickle_module"]  # another may build anything of what it reads
        self._is_usual_pickle = module is pickle or getattr(module, "__name__", "").endswith(
            ("torch._weights_only_unpickler", "lazyload.patching.restricted_pickle")
        )
        asked = []

        def restorer(make: Any, map_location: Any) -> Restore:
            asked.append(map_location)
            restore: Restore = make(map_location)
            return partial(self._restore, restore) if len(asked) == 1 else restore

        with self._hooks[2].applied(restorer):
            return call()

    def _restore(self, restore: Restore, placeholder: Any, location: str) -> Any:
        if not self._coming:  # torch reads nothing, as under skip_data
            return restore(placeholder, location)
        key = self._coming.pop()
        if key not in self._restored:
            self._restored[key] = self._storage(key, partial(_at, restore, location))
        return self._restored[key]

    def _storage(self, key: str, place: Callable[[Any], Any]) -> Any:
        name, tensors = self._names[key], self._tensors
        may_wait = self._saved[name].is_ordinary and self._is_usual_pickle
        if not lazy.is_supported():
            return place(self._in_host_memory(name))
        if self._is_callable:
            return self._call_map_location(name, place, may_wait)
        device = place(empty_storage(0, devices.CPU)).device
        if device.type == "meta":
            return empty_storage(tensors.specs[name].nbytes, _META)
        if may_wait and tensors.can_be_lazy(name, device):
            return self._stand_in(name, device)
        return place(self._read_now(name, device if device.type == "cuda" else devices.CPU))

    def _call_map_location(self, name: str, place: Callable[[Any], Any], may_wait: bool) -> Any:
        """The function gets the values. If it returns them without a look, they stay unread."""
        is_lazy = may_wait and self._tensors.can_be_lazy(name, devices.CPU)
        mapped = self._tensors.reader.mapped_bytes(name) if is_lazy else None
        if mapped is None:
            return place(self._read_now(name, devices.CPU))
        storage = torch_private.untyped_storage(mapped)
        address = storage.data_ptr()
        with _watched(storage) as used:
            result = place(storage)
        if result is storage and used <= _DESCRIBING:
            return self._stand_in(name, devices.CPU)
        self._mapped.append(name)
        return storage.clone() if result is storage and storage.data_ptr() == address else result

    def _in_host_memory(self, name: str) -> Any:
        mapped = self._tensors.reader.mapped(name)
        if mapped is None:
            return self._read_now(name, devices.CPU)
        self._mapped.append(name)
        return torch_private.untyped_storage(mapped)

    def _read_now(self, name: str, device: torch.device) -> Any:
        self._read.append(name)
        return torch_private.untyped_storage(self._tensors.read(name, device))

    def _stand_in(self, name: str, device: torch.device) -> Any:
        """The legacy loader would not share a meta storage, so it gets untouched memory."""
        kind = _META if self._legacy_head is None else devices.CPU
        storage = empty_storage(self._tensors.specs[name].nbytes, kind)
        self._buffers[torch_private.storage_handle(storage)] = self._tensors.buffer(name, device)
        self._tensors_due += self._saved[name].ordinary_uses
        return storage

    def _lazy_for(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage() if tensor.layout is torch.strided else None
        buffer = storage is not None and self._buffers.get(torch_private.storage_handle(storage))
        if not buffer:
            return tensor
        self._tensors_due -= 1
        geometry = Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        result = lazy_tensor(buffer, geometry)
        if type(tensor) is torch.nn.Parameter:
            result = torch.nn.Parameter(result, tensor.requires_grad)
        elif tensor.requires_grad:
            result.requires_grad_()
        vars(result).update(vars(tensor))
        return result

    def _report(self) -> None:
        sizes = {name: spec.nbytes for name, spec in self._tensors.specs.items()}
        read_bytes = sum(sizes[name] for name in self._read)
        if not self._is_started:
            totals.add(other_bytes=self._source.nbytes)
            return
        totals.add(sum(sizes.values()) - read_bytes, read_bytes)
        if read_bytes:
            log.info(
                "%s: %s were read at once, being small, or not plain tensors in plain containers, "
                "or not mappable: %s",
                printable(self._source.name),
                size(read_bytes),
                name_tensors(self._read),
            )


class _Archive:
    """torch's zip reader, which notes each storage that it is asked for, and reads none."""

    def __init__(self, reader: Any, asked: list[str]) -> None:
        self._reader, self._asked = reader, asked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, *_: Any) -> torch.Tensor:
        self._asked.append(name.partition("/")[2])
        return memory.empty((0,), torch.uint8, devices.CPU)


class SourceFile(Reader):
    """With what torch asks of a file object."""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True


@contextmanager
def _watched(storage: Any) -> Iterator[set[str]]:
    """Gives the names of the attributes and methods that are used inside the block."""
    kind: Any = type(storage)
    used: set[str] = set()

    def get(self: Any, name: str) -> Any:
        used.add(name)
        return kind.__getattribute__(self, name)

    def index(self: Any, name: str, *args: Any) -> Any:
        used.add(name)
        return getattr(kind, name)(self, *args)

    methods: dict[str, Any] = {n: partialmethod(index, n) for n in ("__getitem__", "__setitem__")}
    methods["__getattribute__"] = get
    storage.__class__ = type(kind.__name__, (kind,), {"__slots__": (), **methods})
    try:
        yield used
    finally:
        storage.__class__ = kind


def _at(restore: Restore, location: str, storage: Any) -> Any:
    return restore(storage, location)


class _Exchange:
    """Puts `other(tensor)` for each tensor in the dicts, lists and tuples, which may be shared."""

    def __init__(self, other: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._other = other
        self._done: dict[int, tuple[Any, Any]] = {}  # with the old object, so that its id stays
        self._pending: list[Any] = []

    def apply(self, root: Any) -> Any:
        with collector_paused():
            root = self._visit(root)
            while self._pending:
                container = self._pending.pop()
                for key in range(len(container)) if type(container) is list else list(container):
                    container[key] = self._visit(container[key])
        return root

    def _visit(self, value: Any) -> Any:
        kind = type(value)
        if kind not in (dict, OrderedDict, list, tuple, torch.Tensor, torch.nn.Parameter):
            return value
        if id(value) not in self._done:
            new = value
            if isinstance(value, torch.Tensor):
                new = self._other(value)
            elif kind is not tuple:
                self._pending.append(value)
            elif any(self._visit(item) is not item for item in value):
                new = tuple(map(self._visit, value))
            self._done[id(value)] = value, new
        return self._done[id(value)][1]
