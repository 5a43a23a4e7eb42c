"""Streams one file through the engine. Its tensors may come from anywhere."""

from __future__ import annotations

import os

from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.engine.sink import FileSink
from lazyload.engine.staging import Calculate
from lazyload.errors import CheckpointError
from lazyload.formats.writers import SafetensorsWriter, Writer
from lazyload.planning.requests import Medium, Place, Request


def write_file(
    path: str, writer: Writer, reading: ReadOptions, calculate: Calculate, progress: Progress
) -> None:
    """On return the file is whole, synced, and known to open."""
    with open(path, "wb") as file:
        head, *rest = writer.frame(stream_tensors(path, writer, reading, calculate, progress))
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
    """Gives each tensor's checksum. Without a path, nothing is written."""
    requests = file_requests(writer)
    spans = [(writer.offsets[name], writer.offsets[name] + t.nbytes) for name, t, _ in requests]
    sink = FileSink(path or "", writer.nbytes, spans)
    with Executor(requests, reading, progress, calculate) as executor:
        executor.run(requests, sink)
    written = sink.finish()
    # An empty tensor has no bytes to sum. Any other that lacks a sum was not written whole.
    return {name: written[n] if t.nbytes else 0 for n, (name, t, _) in enumerate(requests)}


def file_requests(writer: Writer) -> list[Request]:
    place = Place(Medium.FILE)
    return [Request(name, writer.tensors[name], place) for name in writer.offsets]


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
