"""torch.distributed.checkpoint: .metadata says where each chunk lies, and where it belongs."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression, Joined, Piece, join
from lazyload.core.limits import MAX_INDEX_BYTES
from lazyload.core.manifest import Record, Shape, Stored
from lazyload.errors import CheckpointError, cut_off, damaged
from lazyload.formats import safetensors, torch_zip
from lazyload.formats.opaque import attributes, members
from lazyload.formats.payload import Shard, select
from lazyload.formats.side_files import read_whole
from lazyload.formats.tensor_file import Deferred, TensorFile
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
    if not (folder.has(METADATA) or folder.matches(f"{DATA_FILE}|{RANK_METADATA}")):
        return None
    return Distributed(folder, query) if not folder.subfolder(METADATA) else None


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


class _Place(NamedTuple):
    file: str
    offset: int
    nbytes: int


class _Metadata(NamedTuple):
    entries: dict[Any, Any]
    paths: dict[Any, Any]
    places: dict[tuple[str, Any], dict[str, Any]]  # by a name, and a chunk's origin


class _Chunk(NamedTuple):
    origin: Shape
    shape: Shape
    place: _Place


@dataclass(frozen=True, eq=False)
class _Chunked(Deferred):
    describe: Callable[[], Expression]

    def resolve(self, name: str) -> Expression:
        return self.describe()


class Distributed(Layout):
    """The weights are chosen from the metadata, and only then are their chunks looked into."""

    family = "torch.distributed.checkpoint"
    set_aside: Sequence[str] = ()  # entries that hold no weights, and are wanted among `others`

    def __init__(self, folder: Folder, query: Query) -> None:
        super().__init__(folder, query)
        self._metadata_files = _metadata_files(folder)

    def key_path(self, name: str, saved: Any, is_tensor: bool) -> tuple[Any, ...] | None:
        """Where an entry lay in the state dict; None to leave it out.

        The saved path tells the wrapper `model` from a name that starts with "model.".
        """
        return tuple(members(saved) or (name,))

    def read_shard(self, index: int) -> Shard:
        chunks: dict[int, tuple[str, list[_Chunk]]] = {}
        shard = self._choose(chunks)
        places = {chunk.place: name for name, own in chunks.values() for chunk in own}
        found, files = self._read_all(places)
        tensors = {
            key: self._assemble(*chunks[id(outline)], outline, found)
            if id(outline) in chunks
            else outline
            for key, outline in shard.tensors.items()
        }
        return replace(shard, tensors=tensors, files=[*files, *shard.files])

    def _read_metadata(self, file: str) -> _Metadata:
        source = self.folder.file(file)
        metadata = attributes(Unpickler(source.name, read_whole(source, MAX_INDEX_BYTES)).load())
        places = {}
        for index, place in attributes(metadata.get("storage_data")).items():
            name, offset = attributes(index).get("fqn"), attributes(index).get("offset")
            if type(name) is str:
                places[name, offset if is_shape(offset) else None] = attributes(place)
        entries, paths = (metadata.get(key) for key in ("state_dict_metadata", "planner_data"))
        return _Metadata(attributes(entries), attributes(paths), places)

    def _choose(self, chunks: dict[int, tuple[str, list[_Chunk]]]) -> Shard:
        """Gives tensors without pieces, and puts each one's name and chunks in `chunks`."""
        savers: dict[Any, list[_Metadata]] = {}
        for metadata in self.folder.for_each(self._read_metadata, self._metadata_files):
            for name in metadata.entries:
                savers.setdefault(name, []).append(metadata)
        source = self.folder.file(self._metadata_files[0])
        records: list[Record] = []  # the data that the chosen tensors may stand for

        def describe(name: str) -> Expression:
            outline, own = self._find_chunks(name, savers[name])
            records.append(Record(source, 0, sum(chunk.place.nbytes for chunk in own), None))
            chunks[id(outline)] = name, own
            return outline

        payload: dict[Any, Any] = {}
        values: dict[str, tuple[Any, _Place]] = {}
        for name, (first, *_) in savers.items():
            if type(name) is not str:
                raise self._invalid(name)
            is_tensor = "chunks" in attributes(first.entries[name])
            path = self.key_path(name, first.paths.get(name), is_tensor)
            if path is None:
                continue
            if not all(type(step) in (str, int) for step in path):
                raise self._invalid(name)
            *steps, last = path
            branch = payload
            for step in steps:
                branch = branch.setdefault(step, {})
                if type(branch) is not dict:
                    raise self._invalid(name)
            if is_tensor:
                branch[last] = _Chunked(partial(describe, name))
            elif not steps:
                branch[last] = None
                values[name] = last, self._place(name, first.places.get((name, None), {}))
        found, files = self._read_all({place: name for name, (_, place) in values.items()})
        payload.update((key, found[place]) for key, place in values.values())
        aside = {key: payload.pop(key) for key in self.set_aside if key in payload}
        records += (record for file in files for record in file.records)
        shard = select(TensorFile(source, payload, records), self.query.key)
        return replace(shard, files=files, others={**shard.others, **aside}, roots=())

    def _find_chunks(self, name: str, savers: list[_Metadata]) -> tuple[Joined, list[_Chunk]]:
        """Of a chunk that several ranks stored, the first one's."""
        outlines, chunks = set(), {}
        for metadata in savers:
            outline, boxes = self._outline(name, attributes(metadata.entries[name]))
            outlines.add(outline)
            for origin, shape in boxes:
                if (origin, shape) not in chunks:
                    place = self._place(name, metadata.places.get((name, origin), {}))
                    chunks[origin, shape] = _Chunk(origin, shape, place)
        if len(outlines) > 1:
            raise CheckpointError(
                f"{self.name}: the ranks' metadata disagree on the shape or dtype of {name!r}. "
                "The files may be from different checkpoints."
            )
        return outlines.pop(), list(chunks.values())

    def _outline(
        self, name: str, entry: dict[str, Any]
    ) -> tuple[Joined, list[tuple[Shape, Shape]]]:
        properties = getattr(entry.get("properties"), "state", None)
        dtype = properties[0] if type(properties) is tuple and properties else None
        dtype = dtype or attributes(entry.get("properties")).get("dtype")
        shape: Any = entry.get("size")
        if type(dtype) is not DType or not is_shape(shape):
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
        self, name: str, chunks: list[_Chunk], outline: Expression, found: dict[_Place, Any]
    ) -> Expression:
        pieces = []
        for origin, shape, place in chunks:
            view = found[place]
            if type(view) is not Stored or (view.dtype, view.shape) != (outline.dtype, shape):
                raise damaged(self.name, f"a chunk of {name!r} is not what {METADATA} describes")
            pieces.append(Piece(origin, view))
        if not (tiles(pieces, outline.shape) if outline.nbytes else not pieces):
            raise damaged(self.name, f"the chunks of {name!r} overlap, or leave a part missing")
        return join(outline, outline.shape, pieces)

    def _place(self, name: str, place: dict[str, Any]) -> _Place:
        file, offset, nbytes = (place.get(key, -1) for key in ("relative_path", "offset", "length"))
        if not is_safe_name(file) or not is_shape((offset, nbytes)):
            raise self._invalid(name)
        if place.get("transform_descriptors"):
            raise self._unsupported("compression")
        return _Place(file, offset, nbytes)

    def _read_all(self, names: dict[_Place, str]) -> tuple[dict[_Place, Any], list[TensorFile]]:
        """The payload at each place, and the files that hold them."""
        by_file: dict[str, list[_Place]] = {}
        for place in sorted(names):
            by_file.setdefault(place.file, []).append(place)
        found = {}

        def read_file(file: str) -> TensorFile:
            records: list[Record] = []
            with Reader(self.folder.file(file)) as reader:
                for place in by_file[file]:
                    if place.offset + place.nbytes > reader.source.nbytes:
                        raise cut_off(
                            reader.source.name, f"it ends before the data of {names[place]!r}"
                        )
                reader.expect([edge for p in by_file[file] for edge in _ends(p)], END_BYTES)
                for place in by_file[file]:
                    archive = self._read_archive(reader, names[place], place)
                    found[place] = archive.payload
                    records += archive.records
            return TensorFile(reader.source, None, records)

        return found, self.folder.for_each(read_file, by_file)

    def _read_archive(self, reader: Reader, name: str, place: _Place) -> TensorFile:
        if not torch_zip.recognises(reader.read_at(place.offset, 4)):
            if safetensors.recognises(reader.read_at(0, 16)):
                raise self._unsupported("the safetensors serialization format")
            raise damaged(reader.source.name, f"the data of {name!r} is not a torch archive")
        return torch_zip.read_embedded(reader, place.offset, place.nbytes)

    def _invalid(self, name: object) -> CheckpointError:
        described = repr(name) if type(name) is str else "a tensor"
        return damaged(
            f"{self.name}/{self._metadata_files[0]}", f"its entry for {described} is invalid"
        )

    def _unsupported(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} was written with {what}, which lazyload does not support in this layout. "
            "Save it with FileSystemWriter's defaults."
        )


def _ends(place: _Place) -> tuple[int, int]:
    return place.offset, place.offset + max(place.nbytes - END_BYTES, 0)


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
