"""Reads every byte of a checkpoint against its checksums."""

from __future__ import annotations

import posixpath
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Dict, Iterable, Iterator, Mapping

from lazyload.api.arguments import parse_path
from lazyload.api.options import AnyPath
from lazyload.core.dtypes import UINT8
from lazyload.core.expression import views_of
from lazyload.core.manifest import Record, Stored
from lazyload.engine.engine import Engine, ReadOptions
from lazyload.engine.progress import Progress, show_progress
from lazyload.errors import CheckpointError, NeedsKey, RemoteError, damaged
from lazyload.formats import open_file
from lazyload.formats.payload import Shard, select
from lazyload.formats.tensor_file import TensorFile
from lazyload.layouts import checkpoint_folders, open_layout, weights_files
from lazyload.layouts.base import Query
from lazyload.layouts.dcp import Distributed
from lazyload.layouts.inventory import take_inventory
from lazyload.planning.specs import TensorSpec
from lazyload.storage.base import Folder


@dataclass
class Finding:
    """About one file."""

    name: str
    records: dict[Record, list[str]] = field(default_factory=dict)  # each with its tensors' names
    damaged: list[str] = field(default_factory=list)  # tensors that fail their checksum
    error: str = ""

    @property
    def nbytes(self) -> int:
        return sum(record.nbytes for record in self.records)

    @property
    def unchecked_bytes(self) -> int:
        return sum(record.nbytes for record in self.records if record.crc is None)


class _Findings(Dict[str, Finding]):
    def add(self, file: TensorFile, names: Mapping[Record, list[str]]) -> None:
        finding = self.setdefault(file.source.name, Finding(file.source.name))
        for record in file.records:
            finding.records.setdefault(record, names.get(record, []))
        if file.damage:
            raise damaged(file.source.name, file.damage)

    def add_shard(self, shard: Shard) -> None:
        names: dict[Record, list[str]] = {}
        for name, tensor in shard.tensors.items():
            for record in {view.record for view in views_of(tensor)}:
                names.setdefault(record, []).append(name)
        for file in shard.files:
            self.add(file, names)

    @contextmanager
    def catching(self, name: str) -> Iterator[None]:
        """Notes an error as a fault of that file."""
        try:
            yield
        except RemoteError:  # says nothing of the file
            raise
        except CheckpointError as error:
            finding = self.setdefault(name, Finding(name))
            finding.error = finding.error or str(error)


def verify_checkpoint(
    path: AnyPath, key: str | None, progress: bool | None
) -> tuple[list[Finding], list[str]]:
    """Goes on past damage, so that one run names everything to download again.

    Also gives the other weights files in the checkpoint's folders, which are not read.
    """
    findings = _Findings()
    inventory = take_inventory(_add_weights(findings, parse_path(path), key))
    for folder, name in inventory.files:
        if (file := posixpath.join(folder.path, name)) not in findings:
            with findings.catching(file):
                findings.add(open_file(folder.file(name)), {})
    for folder in inventory.distributed:
        with findings.catching(folder.path):
            _add_distributed(findings, folder)

    total_bytes = sum(finding.nbytes for finding in findings.values())
    with show_progress("verifying", total_bytes, progress, long=True) as display:
        for name, finding in findings.items():
            with findings.catching(name):
                for record in _damaged_records(finding.records, display):
                    unnamed = f"a record beside the weights, at byte {record.offset:,}"
                    finding.damaged += finding.records[record] or [unnamed]
    skipped = [name for name in inventory.other_weights if name not in findings]
    return list(findings.values()), skipped


def _add_weights(findings: _Findings, path: str, key: str | None) -> list[Folder]:
    """Gives the folders that may hold more of the checkpoint."""
    folders = checkpoint_folders(path)
    try:
        layout = open_layout(path, Query(key))
        for shard in layout.all_shards():
            findings.add_shard(shard)
        return [*folders, layout.folder] if folders else []
    except RemoteError:
        raise
    except CheckpointError as error:
        if isinstance(error, NeedsKey) and key != "":  # its bytes can be checked all the same
            return _add_weights(findings, path, "")
        # The checkpoint does not open as a whole, so its files are taken one by one.
        sources = list(weights_files(path))
        if not (sources or take_inventory(folders).distributed):
            raise
        whole = str(error)
    for source in sources:
        with findings.catching(source.name):
            findings.add_shard(select(open_file(source), key, may_be_empty=True))
    if all(finding.error != whole for finding in findings.values()):
        findings[path] = Finding(path, error=whole)
    return folders


def _add_distributed(findings: _Findings, folder: Folder) -> None:
    layout = Distributed(folder, Query())
    for file, locations in layout.locations_by_file().items():
        with findings.catching(posixpath.join(folder.path, file)):
            for location, archive in layout.read_archives(locations):
                findings.add(archive, {record: [location.entry] for record in archive.records})


def _damaged_records(records: Iterable[Record], progress: Progress) -> list[Record]:
    whole = [Stored(UINT8, (r.nbytes,), r.nbytes, r) for r in records]
    with Engine([TensorSpec("", tensor) for tensor in whole], ReadOptions(), progress) as engine:
        damage = engine.damaged_records()
    return sorted(damage, key=lambda record: record.offset)
