"""Streams one file through the engine. Its tensors may come from anywhere.

One process reserves the file, any number write their parts into it, and one finishes it.
"""

from __future__ import annotations

import os
from typing import Mapping, NamedTuple, Sequence

from lazyload.core.expression import Expression
from lazyload.core.extension import native
from lazyload.core.manifest import Shape
from lazyload.core.strides import contiguous_strides, unless_contiguous
from lazyload.engine.engine import ReadOptions, file_errors
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.engine.sink import FileSink
from lazyload.engine.staging import Calculate
from lazyload.errors import CheckpointError
from lazyload.formats.writers import SafetensorsWriter, Writer
from lazyload.planning.requests import Medium, Place, Request


class Part(NamedTuple):
    """A box of the writer's tensor `name`."""

    name: str
    origin: Shape
    tensor: Expression


def write_file(
    path: str, writer: Writer, reading: ReadOptions, calculate: Calculate, progress: Progress
) -> None:
    """On return the file is whole, synced, and known to open."""
    reserve_file(path, writer)
    finish_file(path, writer, stream_tensors(path, writer, reading, calculate, progress))


def reserve_file(path: str, writer: Writer) -> None:
    """Makes the file, of zeros and at its full size."""
    with open(path, "wb"), file_errors():
        native.reserve_file(os.fsencode(path), writer.nbytes)


def write_parts(
    path: str,
    writer: Writer,
    parts: Sequence[Part],
    reading: ReadOptions,
    calculate: Calculate,
    progress: Progress,
    *,
    is_shared: bool,
) -> dict[str, tuple[int, int]]:
    """Writes and syncs. `is_shared`: other hosts write into the file too.

    Gives, for each name in `parts`, a share of the tensor's CRC and the bytes written. Once each
    byte has been written once, the xor of all processes' shares is the CRC.
    """
    placed = [_place(part, writer) for part in parts]
    requests, offsets = [request for request, _ in placed], [offset for _, offset in placed]
    spans = {
        name: (writer.offsets[name], writer.offsets[name] + writer.tensors[name].nbytes)
        for name, _, _ in parts
    }
    names = sorted(spans, key=spans.__getitem__)
    sink = FileSink(path, [spans[name] for name in names], requests, offsets, is_shared)
    with Executor(requests, reading, progress, calculate) as executor:
        executor.run(requests, sink)
    return dict(zip(names, sink.finish()))


def finish_file(path: str, writer: Writer, crcs: Mapping[str, int]) -> None:
    """Writes what lies around the tensors. On return the file is synced, and known to open."""
    head, *rest = writer.frame(crcs)
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        for parts in (rest, [head]):
            for offset, data in parts:
                file.seek(offset)
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
    if isinstance(writer, SafetensorsWriter):
        _reopen(path, writer)


def stream_tensors(
    path: str | None, writer: Writer, reading: ReadOptions, calculate: Calculate, progress: Progress
) -> dict[str, int]:
    """Writes every tensor whole, and gives its checksum. Without a path, nothing is written."""
    parts = [Part(name, (0,) * len(t.shape), t) for name, t, _ in file_requests(writer)]
    shares = write_parts(path or "", writer, parts, reading, calculate, progress, is_shared=False)
    for name, _, tensor in parts:
        if shares[name][1] != tensor.nbytes:
            raise RuntimeError(f"{name!r} was not written whole")
    return {name: shares[name][0] for name in writer.offsets}


def file_requests(writer: Writer) -> list[Request]:
    place = Place(Medium.FILE)
    return [Request(name, writer.tensors[name], place) for name in writer.offsets]


def _place(part: Part, writer: Writer) -> tuple[Request, int]:
    """Its request, and the offset in the file at which that starts."""
    name, origin, tensor = part
    dtype, shape = writer.tensors[name][:2]
    fits = tensor.dtype is dtype and len(origin) == len(tensor.shape) == len(shape)
    if not (fits and all(0 <= at <= n - own for at, own, n in zip(origin, tensor.shape, shape))):
        raise ValueError(f"{tensor.dtype} {tensor.shape} at {origin} is no box of {name!r}")
    strides = contiguous_strides(shape, dtype.itemsize)
    place = Place(Medium.FILE, "", unless_contiguous(tensor.shape, strides, dtype.itemsize))
    offset = writer.offsets[name] + sum(map(int.__mul__, origin, strides))
    return Request(name, tensor, place), offset


def _reopen(path: str, writer: Writer) -> None:
    """A second opinion, from the format's own library."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            fault = "" if set(file.keys()) == set(writer.tensors) else "it sees other names"
    except Exception as error:  # the package raises plain exceptions too
        fault = f"{error!s:.200}"
    if fault:
        dtypes = ", ".join(sorted({tensor.dtype.name for tensor in writer.tensors.values()}))
        raise CheckpointError(
            f"safetensors {safetensors.__version__} can't open the output ({fault}). If it lacks "
            f"one of the dtypes {dtypes}, upgrade it, or use --format pt."
        )
