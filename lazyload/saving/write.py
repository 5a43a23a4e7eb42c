"""Every rank writes its parts into the same files, which the first makes and puts in place."""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from lazyload.conversion.transaction import Transaction, open_transaction
from lazyload.conversion.write import Part, finish_file, reserve_file, write_parts
from lazyload.core.expression import Expression, Quantized
from lazyload.core.manifest import Record, Stored
from lazyload.core.text import name_tensors
from lazyload.distributed.exchange import Exchange
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError
from lazyload.formats.torch_writer import TorchWriter
from lazyload.formats.writers import Writer
from lazyload.lazy.expressions import hold_before_replacing
from lazyload.planning.requests import HOST, Request, plan_reads
from lazyload.runtime.calculate import calculate
from lazyload.saving.agreement import digest
from lazyload.saving.files import Files, stamp_for
from lazyload.saving.parts import own_parts, shared_parts
from lazyload.storage.local import LOCAL

# How long a network file system gets to show a file that another host has just made.
APPEAR_SECONDS, POLL_SECONDS = 3.0, 0.1


@dataclass(frozen=True)
class Writing:
    exchange: Exchange
    reading: ReadOptions
    spans_hosts: bool
    force: bool
    progress: bool | None

    def write(self, path: Path, writer: Writer, parts: Sequence[Part], shown: Progress) -> Any:
        if not parts:
            return {}
        return write_parts(
            str(path), writer, parts, self.reading, calculate, shown, is_shared=self.spans_hosts
        )


def write_files(files: Files, writing: Writing, cleanup: ExitStack) -> None:
    """After an error `cleanup` removes the files. That must wait until the others know of it."""
    exchange, writers, destination = writing.exchange, files.writers, files.destination
    weights = _quantized(writers) if exchange.size > 1 else {}
    sources = {name: own.source for name, own in weights.items()}
    scratch = TorchWriter(sources, stamp_for({}), {})
    unfinished = ExitStack()
    transactions: list[Transaction] = []  # only the first rank has one

    def begin(layouts: Iterator[str]) -> list[str]:
        if len(set(layouts)) > 1:
            raise CheckpointError(
                "The ranks' states disagree: their models' configs or libraries make different "
                "files of them. Nothing was saved. Build the model alike on every rank."
            )
        transaction = cleanup.enter_context(open_transaction(destination, writing.force))
        transactions.append(transaction)
        cleanup.enter_context(unfinished)
        paths = [unfinished.enter_context(transaction.new_file(name)) for name in writers]
        for path, writer in zip(paths, writers.values()):
            reserve_file(str(path), writer)
        if weights:
            paths.append(cleanup.enter_context(transaction.scratch_file(scratch.nbytes)))
        return [path.name for path in paths]

    def commit(shares: Iterator[Any]) -> None:
        for path, writer, crcs in zip(paths, writers.values(), _join_shares(writers, shares)):
            finish_file(str(path), writer, crcs)
        unfinished.close()
        transactions[0].commit()
        cleanup.close()

    layout = [(name, w.nbytes, w.offsets, w.stamp.conversion) for name, w in writers.items()]
    paths = [destination.work_folder / name for name in exchange.decide(digest(layout), begin)]
    _require_visible(paths[0], destination.path)
    exchange.decide(None)
    copies = _share_weights(paths[-1], scratch, weights, writing) if weights else {}
    with exchange.working("saving", _read_bytes(writers), writing.progress) as shown:
        shares = [
            writing.write(path, writer, list(own_parts(writer, copies)), shown)
            for path, writer in zip(paths, writers.values())
        ]
    hold_before_replacing([destination.path])
    exchange.decide(shares, commit)


def _quantized(writers: Mapping[str, Writer]) -> dict[str, Quantized]:
    results = ((name, w.tensors[name]) for w in writers.values() for name in w.offsets)
    return {name: each for name, each in results if type(each) is Quantized and each.is_codes}


def _share_weights(
    path: Path, scratch: Writer, weights: Mapping[str, Quantized], writing: Writing
) -> dict[int, Expression]:
    with writing.exchange.working("", 0, False) as alive:
        parts = [part for name, each in weights.items() for part in shared_parts(name, each)]
        writing.write(path, scratch, parts, alive)
    path.open("rb").close()  # NFS asks its server for a file's time only when it is opened
    source = LOCAL.stat(str(path))
    copies: dict[int, Expression] = {}
    for name, weight in scratch.tensors.items():
        record = Record(source, scratch.offsets[name], weight.nbytes, None)
        copies[id(weight)] = Stored(*weight[:3], record)
    return copies


def _read_bytes(writers: Mapping[str, Writer]) -> int:
    requests = [
        Request(name, w.tensors[name], HOST) for w in writers.values() for name in w.offsets
    ]
    return plan_reads(requests).read_bytes


def _require_visible(path: Path, destination: Path) -> None:
    deadline = time.monotonic() + APPEAR_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"{destination} is not the place that the first rank writes to, so nothing was "
                "saved. Every rank writes its part of the same files: pass the same path on all, "
                "on a file system that all their hosts share."
            )
        time.sleep(POLL_SECONDS)
        for folder in reversed(path.parents):
            with suppress(OSError):  # opening a folder ends NFS's memory of what it lacked
                os.close(os.open(folder, os.O_RDONLY))


def _join_shares(writers: Mapping[str, Writer], shares: Iterator[Any]) -> list[dict[str, int]]:
    crcs: list[dict[str, int]] = [defaultdict(int) for _ in writers]
    written: list[Counter[str]] = [Counter() for _ in writers]
    for files in shares:
        for sums, counts, own in zip(crcs, written, files):
            for name, (crc, nbytes) in own.items():
                sums[name] ^= crc
                counts[name] += nbytes
    for writer, counts in zip(writers.values(), written):
        if faulty := [n for n in writer.offsets if counts[n] != writer.tensors[n].nbytes]:
            raise CheckpointError(
                f"The ranks' shards of {name_tensors(faulty)} don't make up the whole tensor, so "
                "nothing was saved. Pass a group that covers its device mesh, or none."
            )
    return crcs
