"""Somebody else's script, which knows nothing of lazyload: (shard | samples | rank) PATH."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import glm, sampler
from benchmarks.measure import digest, measured, nbytes, prime_memory


def build_model(folder: Path) -> torch.nn.Module:
    shapes = json.loads((folder / "shapes.json").read_text())
    return glm.empty_model(shapes, 1, 0, torch.device("cpu"))


def shard(folder: Path) -> dict[str, Any]:
    model = build_model(folder)
    prime_memory(nbytes(model.state_dict()))
    with measured() as result:
        model.load_state_dict(torch.load(folder / "model.pt")["model"])
    return {**result, "digest": digest(model.state_dict())}


def samples(folder: Path) -> dict[str, Any]:
    total = sum(torch.load(path)["image"].sum().item() for path in sorted(folder.glob("*.pt")))
    return {"digest": total}


def rank(folder: Path) -> dict[str, Any] | None:
    """GLM-130B's way: every rank reads its shard whole, and holds it until all have theirs."""
    dist.init_process_group("gloo")
    index, model = dist.get_rank(), build_model(folder)
    checkpoint = torch.load(glm.shard_path(folder, index), map_location="cpu")
    model.load_state_dict(checkpoint["module"])
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, (os.getpid(), digest(model.state_dict())))
    pids = [os.getppid(), *(pid for pid, _ in found)]
    anonymous_bytes = sum(sampler.status(pid)["RssAnon"] for pid in pids)
    dist.barrier()
    dist.destroy_process_group()
    result = {"digests": [crc for _, crc in found], "anonymous_bytes": anonymous_bytes}
    return None if index else result


if __name__ == "__main__":
    printed = {"shard": shard, "samples": samples, "rank": rank}[sys.argv[1]](Path(sys.argv[2]))
    if printed:
        print(json.dumps(printed))
