"""torch.distributed.checkpoint: .metadata says where each chunk lies, and where it belongs."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression, Joined, Piece, join
from lazyload.core.limits import MAX_INDEX_BYTES, MAX_NESTING
from lazyload.core.manifest import Record, Shape, Stored
from lazyload.errors import CheckpointError, cut_off, damaged
from lazyload.formats import safetensors, torch_zip
from lazyload.formats.opaque import attributes, members
from lazyload.formats.payload import Shard, partition, select
from lazyload.formats.side_files import read_whole
from lazyload.formats.tensor_file import Deferred, TensorFile
from lazyload.formats.tree.flatten import Flattener, KeyPath, unflatten
from lazyload.formats.unpickler import Unpickler, check_size, is_shape
from lazyload.layouts.base import Layout, Query, count_ranks
from lazyload.storage.base import Folder
from lazyload.storage.names import is_safe_name
from lazyload.storage.reader import Reader

METADATA = ".metadata"
DATA_FILE, RANK_METADATA = r".*\.distcp", r"__(0|[1-9]\d{0,5})\.metadata"
MAX_CUT_AXES = 8
END_BYTES = 2048  # an archive of one tensor has all else within this much of its ends


def detect(folder: Folder, query: Query) -> Layout | None:
    return Distributed(folder, query) if is_distributed(folder) else None


def is_distributed(folder: Folder) -> bool:
    has_files = folder.has(METADATA) or folder.matches(f"{DATA_FILE}|{RANK_METADATA}")
    return bool(has_files) and not folder.subfolder(METADATA)


def _metadata_files(folder: Folder) -> list[str]:
    """Saved without collectives, each rank has its own, which knows only that rank's chunks."""
    if folder.has(METADATA):
        return [METADATA]
    found = {int(match[1]) for match in folder.matches(RANK_METADATA)}
    if not found:
        raise CheckpointError(
            f"{folder.path} is missing the hidden file {METADATA}, which `cp *` leaves behind. "
            "Copy it."
        )
    writers = {int(match[1]) for match in folder.matches(r"__(\d{1,6})_\d+\.distcp")}
    file_name = "__{}.metadata".format
    degree = count_ranks(folder, found, file_name, max(found | writers) + 1)
    return list(map(file_name, range(degree)))


class _Location(NamedTuple):
    file: str
    offset: int
    nbytes: int
    entry: str


class _Metadata(NamedTuple):
    entries: dict[Any, Any]
    paths: dict[Any, Any]
    locations: dict[tuple[str, Any], dict[str, Any]]  # by a name, and a chunk's origin


class _Chunk(NamedTuple):
    origin: Shape
    shape: Shape
    location: _Location


class _Described(NamedTuple):
    """A tensor as the metadata describes it."""

    entry: str
    whole: Joined  # without pieces
    chunks: list[_Chunk]


@dataclass(frozen=True, eq=False)
class _Chunked(Deferred):
    """A tensor whose chunks have not been looked into."""

    entry: str
    shape: Any
    dtype: Any
    read: Callable[[str], Expression]

    def resolve(self, name: str) -> Expression:
        return self.read(self.entry)


class Distributed(Layout):
    """The weights are chosen from the metadata, and only then are their chunks looked into."""

    family = "torch.distributed.checkpoint"
    set_aside: Sequence[str] = ()  # entries that hold no weights, and are wanted among `others`

    def __init__(self, folder: Folder, query: Query) -> None:
        super().__init__(folder, query)
        self._metadata_files = _metadata_files(folder)
        self._tensors: dict[str, Expression] = {}

    def key_path(self, name: str, saved: Any, is_tensor: bool) -> KeyPath | None:
        """Where an entry lay in the state dict; None to leave it out.

        The saved path tells the wrapper `model` from a name that starts with "model.".
        """
        return tuple(members(saved) or (name,))

    def read_shard(self, index: int) -> Shard:
        """Of the entries that are no tensors, reads only those at the top level."""
        values, files = self._read_values(lambda path: len(path) == 1)
        source = self.folder.file(self._metadata_files[0])
        records = [record for file in files for record in file.records]
        chosen: dict[str, _Described] = {}

        def describe(tensor: Deferred, name: str) -> Expression:
            if not isinstance(tensor, _Chunked):
                return tensor.resolve(name)
            _, whole, chunks = chosen[name] = self._find_chunks(tensor.entry)
            records.append(Record(source, 0, sum(chunk.location.nbytes for chunk in chunks), None))
            return whole

        payload = self._nest(values)
        aside = {key: payload.pop(key) for key in self.set_aside if key in payload}
        index_file = TensorFile(source, payload, records)
        shard = select(index_file, self.query.key, self.query.may_be_empty, describe)
        read, data_files = self._read_tensors(chosen)
        tensors, others = {**shard.tensors, **read}, {**shard.others, **aside}
        return Shard(tensors, [*data_files, *files], shard.key, others, shard.passed_over)

    def shard_with_values(self, index: int) -> Shard:
        shard = self.shard(index)
        key, walk = self.query.key, Flattener(self.name)
        _, root, _, others = partition(self.name, self._tree, key, walk, may_be_empty=True)
        return replace(shard, others=others, roots=[root] if isinstance(root, dict) else ())

    def tree(self, index: int) -> Any:
        return self._tree

    @cached_property
    def _tree(self) -> dict[Any, Any]:
        values, _ = self._read_values(lambda path: True)
        return self._nest(values)

    @cached_property
    def _savers(self) -> dict[str, list[_Metadata]]:
        """For each entry, the metadata of the ranks that saved it."""
        savers: dict[str, list[_Metadata]] = {}
        for metadata in self.folder.for_each(self._read_metadata, self._metadata_files):
            for name in metadata.entries:
                if type(name) is not str:
                    raise self._invalid(name)
                savers.setdefault(name, []).append(metadata)
        return savers

    @cached_property
    def _paths(self) -> dict[str, KeyPath]:
        paths = {}
        for name, (first, *_) in self._savers.items():
            path = self.key_path(name, first.paths.get(name), self._is_tensor(name))
            if path is None:
                continue
            if len(path) > MAX_NESTING or not all(type(step) in (str, int) for step in path):
                raise self._invalid(name)
            paths[name] = path
        return paths

    def _is_tensor(self, name: str) -> bool:
        return "chunks" in attributes(self._savers[name][0].entries[name])

    def _nest(self, values: Mapping[str, Any]) -> dict[Any, Any]:
        """The tree of all the tensors and of `values`."""
        leaves = [
            (path, values[name] if name in values else self._chunked(name))
            for name, path in self._paths.items()
            if name in values or self._is_tensor(name)
        ]
        return unflatten(f"{self.name}/{self._metadata_files[0]}", leaves)

    def _chunked(self, name: str) -> _Chunked:
        entry = attributes(self._savers[name][0].entries[name])
        dtype = _dtype_of(entry)
        shape = entry.get("size") if dtype and is_shape(entry.get("size")) else None
        return _Chunked(name, shape, dtype, self._read_tensor)

    def _read_values(
        self, is_wanted: Callable[[KeyPath], bool]
    ) -> tuple[dict[str, Any], list[TensorFile]]:
        locations = {
            name: self._location(name, self._savers[name][0].locations.get((name, None), {}))
            for name, path in self._paths.items()
            if is_wanted(path) and not self._is_tensor(name)
        }
        found, files = self._read_all(locations.values())
        return {name: found[location] for name, location in locations.items()}, files

    def _read_tensor(self, name: str) -> Expression:
        """Reads all under the same top-level key with it, since one by one is slow on a network."""
        if name not in self._tensors:
            branch = self._paths[name][:-1][:1]
            near = [other for other, path in self._paths.items() if path[:-1][:1] == branch]
            described = {each: self._find_chunks(each) for each in filter(self._is_tensor, near)}
            self._tensors.update(self._read_tensors(described)[0])
        return self._tensors[name]

    def _read_tensors(
        self, described: Mapping[str, _Described]
    ) -> tuple[dict[str, Expression], list[TensorFile]]:
        locations = {chunk.location for each in described.values() for chunk in each.chunks}
        found, files = self._read_all(locations)
        return {name: self._assemble(*each, found) for name, each in described.items()}, files

    def _read_metadata(self, file: str) -> _Metadata:
        source = self.folder.file(file)
        metadata = attributes(Unpickler(source.name, read_whole(source, MAX_INDEX_BYTES)).load())
        locations = {}
        for index, location in attributes(metadata.get("storage_data")).items():
            name, offset = attributes(index).get("fqn"), attributes(index).get("offset")
            if type(name) is str:
                locations[name, offset if is_shape(offset) else None] = attributes(location)
        entries, paths = (metadata.get(key) for key in ("state_dict_metadata", "planner_data"))
        return _Metadata(attributes(entries), attributes(paths), locations)

    def _find_chunks(self, name: str) -> _Described:
        """Of a chunk that several ranks stored, the first one's."""
        described, chunks = set(), {}
        for metadata in self._savers[name]:
            whole, boxes = self._describe(name, attributes(metadata.entries[name]))
            described.add(whole)
            for origin, shape in boxes:
                if (origin, shape) not in chunks:
                    location = self._location(name, metadata.locations.get((name, origin), {}))
                    chunks[origin, shape] = _Chunk(origin, shape, location)
        if len(described) > 1:
            raise CheckpointError(
                f"{self.name}: the ranks' metadata disagree on the shape or dtype of {name!r}. "
                "The files may be from different checkpoints."
            )
        return _Described(name, described.pop(), list(chunks.values()))

    def _describe(
        self, name: str, entry: dict[str, Any]
    ) -> tuple[Joined, list[tuple[Shape, Shape]]]:
        dtype = _dtype_of(entry)
        shape: Any = entry.get("size")
        if dtype is None or not is_shape(shape):
            raise self._invalid(name)
        boxes = []
        for chunk in map(attributes, members(entry.get("chunks")) or ()):
            origin: Any = chunk.get("offsets")
            sizes: Any = chunk.get("sizes")
            if not (
                is_shape(origin) and is_shape(sizes) and len(origin) == len(sizes) == len(shape)
            ):
                raise self._invalid(name)
            if 0 not in sizes:
                boxes.append((origin, sizes))
        return Joined(dtype, shape, check_size(self.name, shape, dtype), ()), boxes

    def _assemble(
        self, name: str, whole: Expression, chunks: list[_Chunk], found: dict[_Location, Any]
    ) -> Expression:
        pieces = []
        for origin, shape, location in chunks:
            view = found[location]
            view = view.resolve(name) if isinstance(view, Deferred) else view
            if type(view) is not Stored or (view.dtype, view.shape) != (whole.dtype, shape):
                raise damaged(self.name, f"a chunk of {name!r} is not what {METADATA} describes")
            pieces.append(Piece(origin, view))
        if not (tiles(pieces, whole.shape) if whole.nbytes else not pieces):
            raise CheckpointError(
                f"{self.name}: the chunks of {name!r} overlap, or leave a part missing. Some "
                "ranks' files may be lost, or from another checkpoint."
            )
        if len({chunk.location for chunk in chunks}) < len(chunks):
            raise CheckpointError(
                f"{self.name}: one rank saved several chunks of {name!r} as safetensors, and torch "
                "kept only the last. Save it again in torch's default format."
            )
        return join(whole, whole.shape, pieces)

    def _location(self, name: str, location: dict[str, Any]) -> _Location:
        file, offset, nbytes = (
            location.get(key, -1) for key in ("relative_path", "offset", "length")
        )
        if not is_safe_name(file) or not is_shape((offset, nbytes)):
            raise self._invalid(name)
        if location.get("transform_descriptors"):
            raise CheckpointError(
                f"{self.name} was saved with compression, which lazyload does not support. Save it "
                "again with FileSystemWriter's defaults."
            )
        return _Location(file, offset, nbytes, name)

    def _read_all(
        self, locations: Iterable[_Location]
    ) -> tuple[dict[_Location, Any], list[TensorFile]]:
        """The payload at each location, and the files that hold them."""
        by_file, found = _by_file(locations), {}

        def read_file(file: str) -> TensorFile:
            records: list[Record] = []
            for location, archive in self.read_archives(by_file[file]):
                found[location] = archive.payload
                records += archive.records
            return TensorFile(archive.source, None, records)

        return found, self.folder.for_each(read_file, by_file)

    def read_archives(self, locations: list[_Location]) -> Iterator[tuple[_Location, TensorFile]]:
        """What lies at each of one file's locations. All its safetensors chunks have one offset."""
        with Reader(self.folder.file(locations[0].file)) as reader:
            source = reader.source
            inside = [each for each in locations if each.offset + each.nbytes <= source.nbytes]
            reader.expect([edge for location in inside for edge in _ends(location)], END_BYTES)
            tail = lru_cache(maxsize=1)(partial(safetensors.read_tail, reader))
            for location in locations:
                _, offset, nbytes, name = location
                if offset + nbytes > source.nbytes:
                    raise cut_off(source.name, f"it ends before the data of {name!r}")
                head = reader.read_at(offset, 16)
                if torch_zip.recognises(head):
                    yield location, torch_zip.read_embedded(reader, offset, nbytes)
                elif safetensors.recognises(head) and name in tail(offset):
                    tensor = tail(offset)[name]
                    yield location, TensorFile(source, tensor, [tensor.record])
                else:
                    raise damaged(source.name, f"the data of {name!r} is not a torch archive")

    def locations_by_file(self) -> dict[str, list[_Location]]:
        """Of everything in the data files, weights or not."""
        return _by_file(
            self._location(name, stated)
            for metadata in self.folder.for_each(self._read_metadata, self._metadata_files)
            for (name, _), stated in metadata.locations.items()
        )

    def _invalid(self, name: object) -> CheckpointError:
        described = repr(name) if type(name) is str else "a tensor"
        return damaged(
            f"{self.name}/{self._metadata_files[0]}", f"its entry for {described} is invalid"
        )


def _by_file(locations: Iterable[_Location]) -> dict[str, list[_Location]]:
    by_file: dict[str, list[_Location]] = {}
    for location in sorted(locations):
        by_file.setdefault(location.file, []).append(location)
    return by_file


def _ends(location: _Location) -> tuple[int, int]:
    return location.offset, location.offset + max(location.nbytes - END_BYTES, 0)


def _dtype_of(entry: dict[str, Any]) -> DType | None:
    properties = getattr(entry.get("properties"), "state", None)
    dtype = properties[0] if type(properties) is tuple and properties else None
    dtype = dtype or attributes(entry.get("properties")).get("dtype")
    return dtype if type(dtype) is DType else None


def tiles(pieces: Sequence[Piece], shape: Shape) -> bool:
    """Boxes tile a shape exactly when their signed corners cancel, but for the shape's own."""
    boxes = [(origin, view.shape, 1) for origin, view in pieces] + [((0,) * len(shape), shape, -1)]
    axes = [
        a for a, n in enumerate(shape) if any((box[0][a], box[1][a]) != (0, n) for box in boxes)
    ]
    if len(axes) > MAX_CUT_AXES:
        return False
    corners: Counter[Shape] = Counter()
    for origin, sizes, sign in boxes:
        for ends in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(origin[axis] + end * sizes[axis] for axis, end in zip(axes, ends))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())
