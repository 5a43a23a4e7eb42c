"""The extension built from csrc/. Packed lists are native 64-bit integers."""

from typing import Any, Callable, NewType

Engine = NewType("Engine", object)
Sink = NewType("Sink", object)
Pool = NewType("Pool", object)

class FileError(Exception): ...
class LimitError(FileError): ...

class ValueFault(Exception):
    """Its arguments are a ValueFault::Kind and a tag."""

def open_engine(
    segments: list[tuple[object, ...]],
    records: bytes,
    io: int,
    workers: int,
    buffer_bytes: int,
    is_network: bool,
    is_shared: bool,
) -> Engine:
    """Lays segments end to end as addresses. `records` packs (begin, end) pairs to checksum.

    A segment is (nbytes, path, offset, file_bytes, mtime_ns), or (nbytes, remote, offset) with
    a remote as `download` takes it, or (nbytes, read) where read(offset, nbytes) returns bytes.
    Memory is (nbytes, address) on the host, and (nbytes, address, device, stream) on a GPU.
    """

def run(
    engine: Engine,
    copies: bytes,
    to_checksum: bytes,
    sink: Sink,
    progress: Callable[[int, int], bool],
) -> bytes:
    """See Engine::run. Returns a packed (record, crc) pair for each record that it completed."""

def quantize(
    engine: Engine, matrices: bytes, sink: Sink, progress: Callable[[int, int], bool]
) -> bytes:
    """See Engine::quantize. Returns what `run` does."""

def quantize_block(engine: Engine, matrix: bytes, address: int) -> None:
    """See quantize_in_memory."""

def is_on_network(path: bytes) -> bool: ...
def rest(engine: Engine) -> str:
    """Closes its files and unpins its ring. Returns why pinning had failed, if it had."""

def curl_version() -> tuple[str, str | None]:
    """Of libcurl, and of its TLS library. Raises RuntimeError if there is none."""

def open_pool(ca_file: bytes, ca_folder: bytes, stall_seconds: float) -> Pool: ...
def request(
    pool: Pool, route: tuple[str, tuple[str, ...]], nbytes: int, poll: Callable[[], None]
) -> tuple[Any, ...]:
    """Asks once for a file's first bytes, or with HEAD for none. A route is a URL and its headers.

    Returns (libcurl's error, its text, status, header pairs, body). `poll` stops it by raising.
    """

def download(
    remote: tuple[object, ...], offset: int, nbytes: int, poll: Callable[[], None]
) -> bytes:
    """`remote` is (pool, file_bytes, validator_header, validator, route, on_failure).

    on_failure(route, reply, earlier_statuses) returns the next route and the seconds to wait for
    it. See csrc/remote/download.hpp.
    """

def null_sink() -> Sink: ...
def host_sink(transient: bool) -> Sink: ...
def cuda_sink(device: int, stream: int) -> Sink: ...
def reserve_file(path: bytes, nbytes: int) -> None: ...
def file_sink(path: bytes, records: bytes, is_shared: bool) -> Sink: ...
def write_file(sink: Sink, address: int, offset: int, run: int, count: int, stride: int) -> None:
    """Writes `count` runs, which follow each other at `address`, `stride` bytes apart."""

def finish_file(sink: Sink) -> bytes:
    """Syncs the file. Returns a packed (share of the crc, bytes written) pair for each record."""

def resident_bytes(address: int, nbytes: int) -> int: ...
def scan_pickle(data: bytes, depth: int, objects: int, storages: int) -> int:
    """The pickle's length, or 0 if `data` ends first. Raises FileError or LimitError."""

def driver_info() -> tuple[int, int]:
    """The driver's CUDA version (11030 for 11.3) and the number of GPUs."""

def gpu_uuid(device: int) -> bytes: ...
def gpu_info(device: int) -> tuple[str, int, int, bool]:
    """The name, the free and total bytes, and whether a display watchdog is on."""

def gpu_round_trip(device: int) -> None: ...
