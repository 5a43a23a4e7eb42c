"""Clocks, memory peaks and the page cache. Imports no torch."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import subprocess
import sys
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Mapping

from benchmarks import sampler

if TYPE_CHECKING:
    import torch

MIB = 1 << 20
ROOT = Path(__file__).resolve().parents[1]
CLEAR_REFS = Path("/proc/self/clear_refs")
WITH_CHECKOUT = """import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
import lazyload
assert lazyload.__file__.startswith(sys.path.pop(0))
runpy.run_module(sys.argv.pop(1), run_name="__main__")"""


@contextmanager
def measured() -> Iterator[dict[str, Any]]:
    """Gives the seconds, and how far this process's RSS rose, by the kernel's high-water mark."""
    result: dict[str, Any] = {}
    has_mark = CLEAR_REFS.exists()  # gVisor has none, which leaves `sampled`
    if has_mark:
        CLEAR_REFS.write_text("5")
    before, cpu, started = sampler.status()["VmRSS"], time.process_time(), time.perf_counter()
    yield result
    result["seconds"] = time.perf_counter() - started
    result["cpu_seconds"] = time.process_time() - cpu
    result["rss_bytes"] = sampler.status()["VmHWM" if has_mark else "VmRSS"] - before


@contextmanager
def sampled(pids: Iterable[int]) -> Iterator[dict[str, int]]:
    """Gives how far the processes' summed VmRSS, RssAnon and RssFile rose."""
    command = [sys.executable, "-S", sampler.__file__, *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout
        watcher.stdout.readline()
        result: dict[str, int] = {}
        yield result
        result.update(json.loads(watcher.communicate()[0]))


def in_fresh_process(module: str, *arguments: object, checkout: Path | None = None) -> Any:
    """The JSON on the last line that the module prints. `checkout` has the lazyload to use."""
    words = [module, *map(str, arguments)]
    start = ["-c", WITH_CHECKOUT, str(checkout.resolve())] if checkout else ["-m"]
    done = subprocess.run(
        [sys.executable, *start, *words], cwd=ROOT, capture_output=True, text=True
    )
    if done.returncode:
        raise ChildProcessError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def set_cache(path: Path, warm: bool) -> None:
    for file_path in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file_path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            buffer = bytearray(8 * MIB)
            while warm and file.readinto(buffer):
                pass


def drop_half(path: Path) -> None:
    """Takes every second stretch of 16 MiB out of the page cache."""
    with path.open("rb") as file:
        for offset in range(0, path.stat().st_size, 32 * MIB):
            os.posix_fadvise(file.fileno(), offset, 16 * MIB, os.POSIX_FADV_DONTNEED)


@contextmanager
def busy(processes: int) -> Iterator[None]:
    """Beside so many processes that only spin. They end with this one, however it does."""
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: pass"
    command = [sys.executable, "-S", "-c", spin]
    with ExitStack() as stack:
        for _ in range(processes):
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            assert spinner.stdout
            spinner.stdout.readline()
        yield


def prime_memory(nbytes: int) -> None:
    """Touches and frees. A virtual machine gives idle pages back to its host, and whoever touches
    them next waits several times as long as a whole load takes."""
    free_bytes = os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE
    with mmap.mmap(-1, min(nbytes, free_bytes // 2), mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        for _ in range(2):  # the first pass may be slow enough for the host to take others back
            memory[:: mmap.PAGESIZE] = bytes(-(-len(memory) // mmap.PAGESIZE))
            memory.madvise(mmap.MADV_DONTNEED)


def cached_bytes(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        flags = ctypes.create_string_buffer(-(-len(mapping) // mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapping)), flags):
            raise OSError(f"mincore failed on {path}")
    return flags.raw.count(1) * mmap.PAGESIZE


def digest(tensors: Mapping[str, torch.Tensor]) -> int:
    """Of the names, dtypes, shapes and every byte."""
    crc = 0
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        data = ctypes.c_char * (tensor.numel() * tensor.element_size())
        crc = zlib.crc32(data.from_address(tensor.data_ptr()), crc)
    return crc


def nbytes(tensors: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
