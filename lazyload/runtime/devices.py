"""torch's devices, as the engine sees them: a pointer, a device index and a stream handle."""

from __future__ import annotations

import time
from functools import lru_cache
from typing import Callable

import torch

from lazyload.core.collector import with_collector
from lazyload.core.dtypes import DTYPES, DType
from lazyload.core.extension import native
from lazyload.errors import CheckpointError, UsageError
from lazyload.planning.requests import Plan
from lazyload.resources.allocator import GpuMemory, gpu_needs
from lazyload.resources.fit import Need
from lazyload.resources.memory import NO_LIMIT, host_name, host_pools

CPU = torch.device("cpu")
STREAM_POLL_SECONDS = 0.001


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device {device!r} is not valid: {error}") from None
    if resolved.type == "meta":
        raise UsageError("The meta device holds no values. For shapes alone, use open_checkpoint.")
    if resolved.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (resolved.index or 0) >= count:
            raise UsageError(
                f"device {resolved} is not available: torch sees {count} CUDA GPUs. "
                "`lazyload doctor` tells why."
            )
        if resolved.index is None:
            return torch.device("cuda", torch.cuda.current_device())
    return CPU if resolved.type == "cpu" else resolved


def torch_dtype(dtype: DType, name: str) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise CheckpointError(
            f"{name!r} has the dtype {dtype}, which torch {torch.__version__} lacks. Upgrade torch."
        )
    return found


@lru_cache(maxsize=None)
def dtype_of(dtype: torch.dtype) -> DType | None:
    return DTYPES.get(str(dtype).rpartition(".")[2])


def cuda_target(device: torch.device) -> tuple[int, int] | None:
    """The index and current stream of an NVIDIA GPU. ROCm calls its devices "cuda" too."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return device.index, torch.cuda.current_stream(device).cuda_stream


def drain_stream(device: torch.device) -> None:
    """For a load's own kernels, which end. Other work takes `await_stream`."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@with_collector
def await_stream(device: torch.device, idle: Callable[[], None]) -> None:
    """Polls, since nothing could stop a wait in the driver behind work that never ends."""
    while device.type == "cuda" and not torch.cuda.current_stream(device).query():
        idle()
        time.sleep(STREAM_POLL_SECONDS)


def gpu_memory(device: torch.device) -> GpuMemory:
    """No limit where it can't be known."""
    if torch.cuda.get_device_properties(device).is_integrated:
        return GpuMemory(NO_LIMIT)  # its driver counts the page cache as used
    try:
        stats = torch.cuda.memory_stats(device)
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return GpuMemory(NO_LIMIT)
    with torch.cuda.device(device):
        free_bytes, total_bytes = torch.cuda.mem_get_info()
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return GpuMemory(
        free_bytes,
        stats.get("reserved_bytes.all.current", 0),
        stats.get("allocated_bytes.all.current", 0),
        int(share * total_bytes) if share < 1 else None,
    )


def memory_needs(plan: Plan) -> list[Need]:
    needs = []
    for name, sizes in plan.allocations.items():
        device = torch.device(name)
        target = cuda_target(device)
        if target:
            pool = f"{host_name()}/gpu-{native.gpu_uuid(target[0]).hex()}"
            label = f"GPU memory on cuda:{target[0]}"
            needs += gpu_needs(pool, label, sum(sizes), gpu_memory(device))
        elif device.type == "cpu" and any(sizes):
            needs += (Need(p.identity, p.label, sum(sizes), p.free_bytes) for p in host_pools())
    return needs
