"""An FSDP2 model and its AdamW, resumed from one torch.save file of 1.5 GiB on 1, 2 and 3 ranks."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, nbytes, set_cache

LAYERS, WIDTH = 8, 4096
RANKS = (1, 2, 3)


def by_torch(state: dict[str, Any], path: Path, broadcast: bool) -> None:
    is_reader = dist.get_rank() == 0 or not broadcast
    saved = torch.load(path, mmap=True) if is_reader else {"model": {}, "optimizer": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_model_state_dict(state["model"], saved["model"], options=options)
    set_optimizer_state_dict(
        state["model"], state["optimizer"], saved["optimizer"], options=options
    )


WAYS: dict[str, Any] = {
    "lazyload": lazyload.load_into,
    "full_state_dict": lambda state, path: by_torch(state, path, broadcast=False),
    "broadcast_from_rank0": lambda state, path: by_torch(state, path, broadcast=True),
}


def network(layers: int, width: int, device: str) -> torch.nn.Module:
    return torch.nn.Sequential(
        *(torch.nn.Linear(width, width, False, device) for _ in range(layers))
    )


def trial(way: str, path: str) -> dict[str, Any]:
    def build(layers: int, width: int) -> dict[str, Any]:
        model = network(layers, width, "meta")
        fully_shard(model)
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.data.zero_()
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    if not dist.is_initialized():  # FSDP2 needs a group even for one rank
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    WAYS[way](build(1, 8), Path(path).with_name("tiny.pt"))  # for the imports
    state = build(LAYERS, WIDTH)
    set_cache(Path(path), warm=True)
    dist.barrier()
    with measured() as result:
        WAYS[way](state, Path(path))
    weights = {name: tensor.to_local() for name, tensor in state["model"].state_dict().items()}
    moments = {
        f"{name}.{key}": state["optimizer"].state[parameter][key].to_local()
        for name, parameter in state["model"].named_parameters()
        for key in ("exp_avg", "exp_avg_sq")
    }
    beyond_bytes = result["rss_bytes"] - nbytes(moments)  # the model's shards were there before
    return {**result, "rss_bytes": beyond_bytes, "digest": digest({**weights, **moments})}


def write_checkpoint(path: Path, layers: int, width: int) -> None:
    model = network(layers, width, "cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(2, width)).sum().backward()
    optimizer.step()
    torch.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), path)


def main() -> None:
    options = report.make_comparing_parser(__doc__, repeats=3).parse_args()
    results = {}
    with report.scratch(options) as folder:
        path = folder / "state.pt"
        write_checkpoint(path, LAYERS, WIDTH)
        write_checkpoint(folder / "tiny.pt", 1, 8)
        for ranks in RANKS:
            title = f"AdamW under FSDP2, warm, world size {ranks}"
            results[title] = contest(
                options, title, "benchmarks.resume", list(WAYS), path, ranks=ranks
            )
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
