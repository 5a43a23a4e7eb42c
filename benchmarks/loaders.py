"""Each loader in its best documented setting, and the hardware's own limits."""

from __future__ import annotations

import inspect
import mmap
import os
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Tuple

import torch

import lazyload
from benchmarks.measure import MIB

Items = Iterable[Tuple[str, torch.Tensor]]
DIRECT_READERS, DIRECT_READ_BYTES = 14, 2 * MIB  # lazyload's slots


@dataclass(frozen=True)
class Task:
    path: Path
    device: torch.device
    model: torch.nn.Module | None  # None: the results are kept, so they must own their memory
    prepared: Any = None

    @property
    def keeps(self) -> bool:
        return self.model is None


@dataclass(frozen=True)
class Loader:
    format: str
    modules: tuple[str, ...]  # imported before the clock starts
    read: Callable[[Task], Items]
    prepare: Callable[[Task], Any] = lambda _: None  # before the clock starts


def torch_load(path: Path, **options: Any) -> Any:
    """With those options that this torch has, and its faster unpickler, which runs any code."""
    known = inspect.signature(torch.load).parameters
    options = {k: v for k, v in {"weights_only": False, **options}.items() if k in known}
    return torch.load(str(path), **options)["module"]


def _lazyload(task: Task, verify: bool = True) -> Items:
    if task.model is None:
        return lazyload.load_tp_checkpoint(task.path, device=task.device, verify=verify).items()
    lazyload.load_into(task.model, task.path, verify=verify)
    return ()


def _torch(task: Task) -> Items:
    yield from torch_load(task.path, map_location=task.device).items()


def _torch_default(task: Task) -> Items:
    yield from torch.load(task.path, map_location=task.device)["module"].items()


def _torch_mmap(task: Task) -> Items:
    for name, tensor in torch_load(task.path, map_location="cpu", mmap=True).items():
        yield name, tensor.to(task.device, copy=True) if task.keeps else tensor


def _safetensors(task: Task, **options: Any) -> Items:
    from safetensors import safe_open

    is_view = not options and task.device.type == "cpu"
    with safe_open(task.path, "pt", str(task.device), **options) as file:
        for name in file.offset_keys():
            tensor = file.get_tensor(name)
            yield name, tensor.clone() if is_view and task.keeps else tensor


def _fastsafetensors(task: Task) -> Items:
    from fastsafetensors import fastsafe_open

    has_gds = task.device.type == "cuda" and os.path.exists("/proc/driver/nvidia-fs")
    with fastsafe_open(str(task.path), device=str(task.device), nogds=not has_gds) as file:
        names = file.keys()
        yield from ((name, file.get_tensor(name)) for name in names)


def _runai(task: Task) -> Items:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(task.path), device=str(task.device), owned=task.keeps)
        yield from streamer.get_tensors()


def _tensorizer(task: Task) -> Items:
    from tensorizer import TensorDeserializer

    with TensorDeserializer(str(task.path), device=task.device) as file:
        yield from file.items()


def _direct_memory(task: Task) -> mmap.mmap:
    """New host tensors are fresh huge pages. Any other destination is a few buffers and no more,
    since a loader overlaps its copy with the reads."""
    is_whole = task.keeps and task.device.type == "cpu"
    blocks = task.path.stat().st_size // DIRECT_READ_BYTES + 1 if is_whole else DIRECT_READERS
    memory = mmap.mmap(-1, blocks * DIRECT_READ_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # not every kernel has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    if not is_whole:
        memory.write(bytes(len(memory)))
    return memory


def _direct_reads(task: Task) -> Iterator[tuple[str, torch.Tensor]]:
    """The whole file, with nothing parsed or checked."""
    nbytes, memory = task.path.stat().st_size, task.prepared
    view, fd = memoryview(memory), os.open(task.path, os.O_RDONLY | os.O_DIRECT)

    def read(offset: int) -> int:
        at = offset % len(view)
        return os.preadv(fd, [view[at : at + DIRECT_READ_BYTES]], offset)

    with ThreadPoolExecutor(DIRECT_READERS) as pool:
        assert sum(pool.map(read, range(0, nbytes, DIRECT_READ_BYTES))) == nbytes
    os.close(fd)
    if task.keeps and task.device.type == "cpu":
        yield "file", torch.frombuffer(memory, dtype=torch.uint8, count=nbytes)


def _pinned_memory(task: Task) -> tuple[torch.Tensor, torch.Tensor]:
    source = torch.zeros(32 * MIB, dtype=torch.uint8, pin_memory=True)
    target = torch.zeros(task.path.stat().st_size, dtype=torch.uint8, device=task.device)
    torch.cuda.synchronize()
    return source, target


def _pinned_copy(task: Task) -> Items:
    """As many bytes as the file has, from one pinned buffer into memory that exists."""
    source, target = task.prepared
    for block in target.split(len(source)):
        block.copy_(source[: len(block)], non_blocking=True)
    return ()


# The calls import their parts on first use, which is not to be timed. These are not among them.
_NOT_FOR_LOADING = tuple(
    f"lazyload.{name}"
    for name in (
        "__main__",
        "cli",
        "frameworks.diffusers",
        "frameworks.peft",
        "frameworks.transformers",
        "integrations",
        "patching",
        "lazy.",
        "model.through",
        "model.copies",
    )
)
_OURS = tuple(
    module.name
    for module in pkgutil.walk_packages(lazyload.__path__, "lazyload.")
    if not module.name.startswith(_NOT_FOR_LOADING)
)
LOADERS = {
    "lazyload": Loader("pt", _OURS, _lazyload),
    "lazyload, verify=False": Loader("pt", _OURS, partial(_lazyload, verify=False)),
    "lazyload, safetensors": Loader("safetensors", _OURS, _lazyload),
    "torch.load": Loader("pt", (), _torch),
    "torch.load, defaults": Loader("pt", (), _torch_default),
    "torch.load, mmap": Loader("pt", (), _torch_mmap),
    "safetensors, mmap": Loader("safetensors", ("safetensors.torch",), _safetensors),
    "safetensors, pread": Loader(
        "safetensors", ("safetensors.torch",), partial(_safetensors, backend="pread")
    ),
    "fastsafetensors": Loader("safetensors", ("fastsafetensors",), _fastsafetensors),
    "Run:ai streamer": Loader("safetensors", ("runai_model_streamer",), _runai),
    "tensorizer": Loader("tensorizer", ("tensorizer",), _tensorizer),
}
LIMITS = {
    "bare direct reads": Loader("pt", (), _direct_reads, _direct_memory),
    "bare pinned copy": Loader("pt", (), _pinned_copy, _pinned_memory),
}
