"""A 1 GiB FSDP2 model on four ranks, filled from one whole file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, set_cache

LAYERS, WIDTH = 16, 4096


def broadcast(model: torch.nn.Module, path: Path) -> None:
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state: dict[str, Any] = load_file(path) if dist.get_rank() == 0 else {}
    set_model_state_dict(model, state, options=options)


def storage_reader(model: torch.nn.Module, path: Path) -> None:
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(path.parent)))  # type: ignore[attr-defined]


WAYS: dict[str, Any] = {
    "lazyload": lazyload.load_into,
    "broadcast_from_rank0": broadcast,
    "HuggingFaceStorageReader": storage_reader,
}


def trial(way: str, path: str, layers: str, width: str) -> dict[str, Any]:
    def build(layers: int, width: int) -> torch.nn.Module:
        model = torch.nn.Sequential(
            *(torch.nn.Linear(width, width, False, "meta") for _ in range(layers))
        )
        fully_shard(model)
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.data.zero_()
        return model

    WAYS[way](build(1, 8), Path(path).parent / "tiny" / "model.safetensors")  # for the imports
    model = build(int(layers), int(width))
    set_cache(Path(path), warm=True)
    dist.barrier()
    with measured() as result:
        WAYS[way](model, Path(path))
    return {**result, "digest": digest({n: t.to_local() for n, t in model.state_dict().items()})}


def main() -> None:
    options = report.make_comparing_parser(__doc__, repeats=3).parse_args()
    with report.scratch(options) as folder:
        path = folder / "model.safetensors"
        save_file({f"{n}.weight": torch.rand(WIDTH, WIDTH) for n in range(LAYERS)}, path)
        (folder / "tiny").mkdir()
        save_file({"0.weight": torch.rand(8, 8)}, folder / "tiny" / path.name)
        title, arguments = "FSDP2 on four ranks, warm", (path, LAYERS, WIDTH)
        results = contest(options, title, "benchmarks.fsdp", list(WAYS), *arguments, ranks=4)
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
