"""What tells one conversion's files from another's."""

from __future__ import annotations

import hashlib
from typing import Mapping, NamedTuple, Sequence

from lazyload.conversion.output_options import OutputOptions
from lazyload.core.expression import Expression, views_of
from lazyload.core.manifest import Extent
from lazyload.formats.stamp import VERSION
from lazyload.formats.tensor_file import TensorFile
from lazyload.planning.catalog import Catalog
from lazyload.storage import storage_for


class Fingerprint(NamedTuple):
    conversion: str
    source_copy: str  # see `Stamp`


def take_fingerprint(models: Sequence[tuple[str, Catalog, OutputOptions]]) -> Fingerprint:
    """Each model comes with the folder that it is written to."""
    described = [(folder, _describe(catalog, options)) for folder, catalog, options in models]
    files = [file for _, catalog, _ in models for file in source_files(catalog)]
    if all(record.crc is not None for file in files for record in file.records):
        return Fingerprint(_digest(described), "")
    paths = sorted({extent.path for extent in _extents(files)})
    return Fingerprint(_digest(described), _digest([storage_for(p).version(p) for p in paths]))


def source_files(catalog: Catalog) -> list[TensorFile]:
    return [file for shard in catalog.layout.all_shards() for file in shard.files]


def _describe(catalog: Catalog, options: OutputOptions) -> object:
    """Not the paths: hosts may mount the source in different places."""
    layout, files, target = catalog.layout, source_files(catalog), options.target
    return (
        VERSION,
        sorted((e.offset, e.nbytes, e.file_bytes, e.mtime_ns) for e in _extents(files)),
        [record.crc for file in files for record in file.records],
        [_digest_index(shard.tensors) for shard in layout.all_shards()],
        [(name, catalog.rule_for(name)) for name in layout.shard(0).tensors],
        (
            layout.query.key,
            catalog.stored_names(layout.shard(0).tensors),
            catalog.degree(target),
            target.dtype,
            sorted(target.spared),
            target.scheme.fingerprint if target.scheme else 0,
            options.format,
            options.max_shard_bytes,
            *sorted(options.metadata.items()),
            *layout.recipe,
        ),
    )


def _extents(files: Sequence[TensorFile]) -> set[Extent]:
    return {extent for file in files for extent in file.source.extents}


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _digest_index(tensors: Mapping[str, Expression]) -> str:
    """The same bytes are another source under other names, shapes or strides."""
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        views = [(view.record[1:], view[4:]) for view in views_of(tensor)]
        digest.update(ascii((name, tensor.dtype, tensor.shape, views)).encode())
    return digest.hexdigest()
