"""One loader on one file, in this fresh process.

LOADER PATH DEVICE new|model warm|cold|half [DTYPE [BUSY_PROCESSES]]
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

import lazyload
from benchmarks import glm
from benchmarks.loaders import LIMITS, LOADERS, Task
from benchmarks.measure import (
    busy,
    cached_bytes,
    digest,
    drop_half,
    measured,
    nbytes,
    prime_memory,
    sampled,
    set_cache,
)


def main(
    name: str,
    path: Path,
    device: torch.device,
    into_model: bool,
    cache: str,
    dtype: str = "float16",
    busy_processes: str = "0",
) -> None:
    loader = {**LOADERS, **LIMITS}[name]
    for module in loader.modules:
        importlib.import_module(module)
    torch.ones(1 << 20, device=device).cpu()  # starts the GPU, and torch's threads
    model, tensors = None, {}
    if into_model:
        described = lazyload.open_checkpoint(path.with_suffix(".safetensors")).tensors()
        model = glm.empty_model({key: t.shape for key, t in described.items()}, 1, 0, device)
        tensors = model.to(getattr(torch, dtype)).state_dict()

    warm, task = cache != "cold", Task(path, device, model)
    task = replace(task, prepared=loader.prepare(task))
    set_cache(path, warm)
    if device.type == "cpu":
        prime_memory(5 * path.stat().st_size // 2)
    if warm:  # again, since the kernel may have dropped some of it meanwhile
        set_cache(path, warm)
    if cache == "half":
        drop_half(path)
    cached = cached_bytes(path)
    with busy(int(busy_processes)), sampled([os.getpid()]) as peaks, measured() as result:
        for key, tensor in loader.read(task):
            if into_model:
                tensors[key].copy_(tensor)
            else:
                tensors[key] = tensor if tensor.device == device else tensor.to(device)
        if device.type == "cuda":
            torch.cuda.synchronize()
    destination = nbytes(tensors) if device.type == "cpu" and not into_model else 0
    result["rss_bytes"] = max(result["rss_bytes"], peaks["VmRSS"]) - destination
    result["anonymous_bytes"] = peaks["RssAnon"] - destination
    result["file_backed_bytes"] = peaks["RssFile"]
    result["cache_added_bytes"] = cached_bytes(path) - cached
    print(json.dumps({**result, "digest": None if name in LIMITS else digest(tensors)}))


if __name__ == "__main__":
    name, path, device, destination, *others = sys.argv[1:]
    main(name, Path(path), torch.device(device), destination == "model", *others)
