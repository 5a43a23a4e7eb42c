"""Reads every byte of a checkpoint against its checksums."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator

from lazyload.api.arguments import parse_path
from lazyload.api.options import AnyPath
from lazyload.core.dtypes import UINT8
from lazyload.core.expression import views_of
from lazyload.core.manifest import Record, Stored
from lazyload.engine.engine import Engine, ReadOptions
from lazyload.engine.progress import Progress, show_progress
from lazyload.errors import CheckpointError, RemoteError
from lazyload.formats import open_file
from lazyload.formats.payload import Shard, select
from lazyload.formats.tensor_file import TensorFile
from lazyload.layouts import open_layout, weights_files
from lazyload.layouts.base import Query
from lazyload.planning.specs import TensorSpec


@dataclass
class Finding:
    """About one file."""

    name: str
    records: list[Record] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # tensors that fail their checksum
    error: str = ""

    @property
    def nbytes(self) -> int:
        return sum(record.nbytes for record in self.records)

    @property
    def unchecked_bytes(self) -> int:
        return sum(record.nbytes for record in self.records if record.crc is None)


def verify_checkpoint(path: AnyPath, key: str | None, progress: bool | None) -> list[Finding]:
    """Goes on past damage, so that one run names everything to download again."""
    findings: dict[str, Finding] = {}
    users: dict[Record, list[str]] = {}
    files: list[TensorFile] = []
    for shard in _shards(parse_path(path), key):
        if isinstance(shard, CheckpointError):
            findings[str(shard)] = Finding("", error=str(shard))
            continue
        files += shard.files
        for name, tensor in shard.tensors.items():
            for record in {view.record for view in views_of(tensor)}:
                users.setdefault(record, []).append(name)
    for file in files:
        findings.setdefault(file.source.name, Finding(file.source.name)).records += file.records

    total_bytes = sum(finding.nbytes for finding in findings.values())
    with show_progress("verifying", total_bytes, progress, long=True) as display:
        for finding in findings.values():
            try:
                for record in _damaged_records(finding.records, display):
                    unnamed = f"a record beside the weights, at byte {record.offset:,}"
                    finding.damaged += users.get(record, [unnamed])
            except RemoteError:  # says nothing of the file
                raise
            except CheckpointError as error:
                finding.error = str(error)
    return list(findings.values())


def _shards(path: str, key: str | None) -> Iterator[Shard | CheckpointError]:
    try:
        layout = open_layout(path, Query(key))
        shards = layout.all_shards()
    except RemoteError:
        raise
    except CheckpointError as error:
        # The checkpoint does not open as a whole, so its files are taken one by one.
        sources = list(weights_files(path))
        if not sources:
            raise
        yield error
        for source in sources:
            try:
                yield select(open_file(source), key, may_be_empty=True)
            except CheckpointError as file_error:
                yield file_error
    else:
        yield from shards


def _damaged_records(records: list[Record], progress: Progress) -> list[Record]:
    whole = [Stored(UINT8, (r.nbytes,), r.nbytes, r) for r in dict.fromkeys(records)]
    with Engine([TensorSpec("", tensor) for tensor in whole], ReadOptions(), progress) as engine:
        damage = engine.damaged_records()
    return sorted(damage, key=lambda record: record.offset)
