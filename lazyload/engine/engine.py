"""The typed face of csrc/: moves planned tensors to a sink, and checks them on the way."""

from __future__ import annotations

import os
import re
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Sequence, Union

from lazyload.core.collector import with_collector
from lazyload.core.expression import Expression, Quantized, sources_of, views_of
from lazyload.core.extension import native
from lazyload.core.limits import MIB
from lazyload.core.manifest import (
    Absent,
    AnySource,
    Extent,
    Inflated,
    Inline,
    Memory,
    Record,
    Source,
)
from lazyload.core.text import log, name_tensors, size
from lazyload.engine.descriptors import (
    describe_block,
    describe_copies,
    describe_matrices,
    pack,
    pairs,
)
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError, overflow
from lazyload.formats.inflate import Inflater
from lazyload.planning.checks import plan_checks
from lazyload.planning.requests import HOST, Request
from lazyload.planning.specs import TensorSpec
from lazyload.storage import network_extents, storage_for
from lazyload.storage.local import LOCAL
from lazyload.storage.reader import Reader
from lazyload.storage.remote import RemoteStorage

if TYPE_CHECKING:
    from lazyload._native import Sink

# To start with, one for each core, if the buffer has room. Two cores need four to keep a disk busy.
MIN_WORKERS, MAX_WORKERS = 4, 64
IO_MODES = ("auto", "mmap", "pread", "direct")  # in the order of `Io` in csrc/worker.hpp
OVERFLOW, SCALE_OVERFLOW = 0, 1  # `ValueFault::Kind` in csrc/transform.hpp
Named = Sequence[Union[TensorSpec, Request]]


@dataclass(frozen=True)
class ReadOptions:
    verify: bool = True
    io: str = "auto"
    buffer_bytes: int = 32 * MIB
    is_shared: bool = False  # other processes of this host may want the same bytes


class Engine:
    """Holds the ring, and the state of the checksums, for the length of one call."""

    def __init__(self, tensors: Named, options: ReadOptions, progress: Progress) -> None:
        self._named, self._progress = tensors, progress
        self._in_use, self._is_cancelled = threading.RLock(), False
        expressions = [each.tensor for each in tensors]
        checks = plan_checks(expressions if options.verify else ())
        self._records, self.checked_bytes = checks.records, 0
        self._damaged: set[Record] = set()
        if checks.bytes_without_crc:
            log.info("%s are unchecked: no checksum is stored", size(checks.bytes_without_crc))
        if checks.bytes_in_part:
            log.info(
                "%s are unchecked: their checksums cover more than this rank reads",
                size(checks.bytes_in_part),
            )

        segments: list[tuple[object, ...]] = []
        self._bases: dict[AnySource, int] = {}
        inflater, end = Inflater(), 0
        sources = sources_of(expressions)
        for source in sources:
            self._bases[source], end = end, end + source.nbytes
            if isinstance(source, Inflated):
                segments.append((source.nbytes, partial(inflater.read, source)))
            elif isinstance(source, Inline):
                segments.append((source.nbytes, partial(_slice, source.data)))
            elif isinstance(source, Memory):
                segments.append((source.nbytes, *source.locate(self.idle)))
            elif isinstance(source, Absent):
                segments.append((source.nbytes, partial(_refuse, source)))
            else:
                segments += map(_segment, source.extents)
        workers = min(max(len(os.sched_getaffinity(0)), MIN_WORKERS), MAX_WORKERS)
        self._checked_spans = self._spans(self._records)
        is_remote = any(isinstance(segment[1], tuple) for segment in segments)
        is_network = is_remote or bool(network_extents(sources))
        with file_errors():
            self._native = native.open_engine(
                segments,
                self._checked_spans,
                IO_MODES.index(options.io),
                workers,
                options.buffer_bytes,
                is_network,
                is_network and options.is_shared and not is_remote,
            )

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rest(self) -> None:
        """Lets go of its files, its connections and its pinned memory, until the next run."""
        with self._in_use:  # a second Ctrl-C ends the wait for the thread that reads ahead
            failure = native.rest(self._native)
        if failure:
            log.warning(
                "The bounce buffers could not be pinned, so copies were slower: %s", failure
            )

    def cancel(self) -> None:
        """Stops another thread's read. The engine can then only be closed."""
        self._is_cancelled = True

    def close(self) -> None:
        self.rest()
        del self._native  # a traceback may keep this object alive, but not its ring

    def copy(
        self,
        requests: Sequence[Request],
        addresses: Sequence[int],
        sink: Sink,
        finish: bool = False,
    ) -> None:
        """With `finish`, also reads whatever the checksums still lack."""
        if self._damaged:  # a record is summed only once
            records = (view.record for request in requests for view in views_of(request.tensor))
            self._raise_for([record for record in records if record in self._damaged])
        if damage := self._copy(requests, addresses, sink, finish):
            self._raise_for(damage)

    def quantize(self, requests: Sequence[Request], addresses: Sequence[int], sink: Sink) -> None:
        matrices = describe_matrices(requests, addresses, self._bases)
        try:
            checksums = self._read(native.quantize, matrices, sink)
        except native.ValueFault as fault:
            name, tensor, _ = requests[fault.args[1]]
            assert isinstance(tensor, Quantized)
            raise _quantize_error(name, tensor, fault.args[0]) from None
        self._raise_for(self._damage(checksums))

    def quantize_block(
        self, name: str, tensor: Quantized, source_address: int, addresses: Sequence[int]
    ) -> None:
        """Its source lies in host memory. `addresses` are for its codes and its scales, or 0."""
        matrix = describe_block(tensor.source, tensor.quantizer, addresses)
        try:
            native.quantize_block(self._native, matrix, source_address)
        except native.ValueFault as fault:
            raise _quantize_error(name, tensor, fault.args[0]) from None

    def damaged_records(self) -> list[Record]:
        """Reads all its tensors, with a checksum or not, and goes on past damage."""
        requests = [Request(each.name, each.tensor, HOST) for each in self._named]
        return self._copy(requests, [0] * len(requests), native.null_sink(), True)

    def finish(self, records: Iterable[Record] | None = None) -> None:
        """Reads whatever the checksums of these records, or of all, still lack."""
        spans = self._checked_spans if records is None else self._spans(records)
        self._raise_for(self._damage(self._read(native.run, b"", spans, native.null_sink())))

    def idle(self) -> None:
        """For a wait outside the engine, so that another rank's failure is still heard."""
        self._progress.idle()

    def _copy(
        self, requests: Sequence[Request], addresses: Sequence[int], sink: Sink, finish: bool
    ) -> list[Record]:
        damage = []
        try:
            for batch, is_last in describe_copies(requests, addresses, self._bases):
                spans = self._checked_spans if finish and is_last else b""
                if checksums := self._read(native.run, batch, spans, sink):
                    damage += self._damage(checksums)
        except native.ValueFault as fault:
            name, tensor, _ = requests[fault.args[1]]
            raise overflow(name, tensor.dtype.name) from None
        return damage

    def _spans(self, records: Iterable[Record]) -> bytes:
        words: list[int] = []
        for source, offset, nbytes, _ in records:
            start = self._bases[source] + offset
            words += (start, start + nbytes)
        return pack(words)

    @with_collector
    def _read(self, call: Callable[..., bytes], *arguments: object) -> bytes:
        try:  # `file_errors` would add a tenth to a small copy's time
            with self._in_use:
                return call(self._native, *arguments, self._tick)
        except native.FileError as error:
            raise _file_error(error) from None

    def _damage(self, checksums: bytes) -> list[Record]:
        summed = [(self._records[index], crc) for index, crc in pairs(checksums)]
        self.checked_bytes += sum([record.nbytes for record, _ in summed])
        return [record for record, crc in summed if record.crc != crc]

    def _tick(self, moved_bytes: int, advanced: int) -> bool:
        if self._is_cancelled:
            raise CancelledError
        if moved_bytes or advanced:
            self._progress.advance(moved_bytes)
        else:
            self.idle()
        return self._progress.is_ahead()

    def _raise_for(self, damage: list[Record]) -> None:
        if not damage:
            return
        self._damaged.update(damage)
        source = damage[0].source
        records = {record for record in damage if record.source is source}
        names = dict.fromkeys(
            _stored_name(each.name, each.tensor)
            for each in self._named
            if any(view.record in records for view in views_of(each.tensor))
        )
        raise CheckpointError(
            f"{source.name} is damaged: the data of {name_tensors(names)} fails its CRC checksum. "
            "Download or copy the file again; `lazyload verify` lists all the damage."
        )


def _quantize_error(name: str, tensor: Quantized, kind: int) -> CheckpointError:
    name, dtype = _stored_name(name, tensor), tensor.source.dtype
    if kind in (OVERFLOW, SCALE_OVERFLOW):
        is_cast = kind == OVERFLOW and dtype.itemsize <= 4
        return overflow(name, dtype.name if is_cast else "float16")
    return CheckpointError(
        f"{name!r} holds non-finite values (NaN or infinity), so it can't be quantized."
    )


def _stored_name(name: str, tensor: Expression) -> str:
    return name[: len(name) - len(tensor.result.suffix)] if type(tensor) is Quantized else name


def _segment(extent: Extent) -> tuple[object, ...]:
    """The engine reads local files and URLs itself, and asks any other storage for each range."""
    storage = storage_for(extent.path)
    if isinstance(storage, RemoteStorage):
        return extent.nbytes, storage.file(extent.path).for_engine(), extent.offset
    if storage is LOCAL:
        path = os.fsencode(extent.path)
        return extent.nbytes, path, extent.offset, extent.file_bytes, extent.mtime_ns

    def read(offset: int, nbytes: int) -> bytes:
        with Reader(Source(extent.path, extent.nbytes, (extent,))) as reader:
            return reader.read_at(offset, nbytes)

    return extent.nbytes, read


def _slice(data: bytes, offset: int, nbytes: int) -> bytes:
    return data[offset : offset + nbytes]


def _refuse(source: Absent, offset: int, nbytes: int) -> bytes:
    raise CheckpointError(
        f"A part of {source.name!r} that only another rank holds can't be read here."
    )


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except native.FileError as error:
        raise _file_error(error) from None


def _file_error(error: Exception) -> CheckpointError:
    """A file that is held open is read through a link, which would tell the user nothing."""
    return CheckpointError(
        re.sub(r"/proc/self/fd/\d+", lambda m: os.path.realpath(m[0]), str(error))
    )
