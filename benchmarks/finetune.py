"""A 1 GiB Mixtral, from the folder that save_pretrained wrote into FSDP2 on three ranks."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, nbytes, prime_memory, set_cache
from benchmarks.pretrained import write_model

RANKS = 3


def shard(model: Any) -> Any:
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def with_lazyload(folder: str, **options: Any) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    lazyload.load_into(shard(model), folder, **options)
    return model


def with_transformers(folder: str) -> Any:
    return shard(AutoModelForCausalLM.from_pretrained(folder))


WAYS: dict[str, Any] = {"lazyload": with_lazyload, "from_pretrained": with_transformers}


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def trial(way: str, folder: str) -> dict[str, Any]:
    WAYS[way](f"{folder}-tiny")  # so that the imports are not measured
    prime_memory(1 << 30)
    set_cache(Path(folder), warm=True)
    dist.barrier()
    with measured() as result:
        model = WAYS[way](folder)
    shards = {name: tensor.to_local() for name, tensor in model.state_dict().items()}
    # FSDP2 pads a short shard to the first rank's length, whoever fills it.
    result["rss_bytes"] -= sum(tensor.untyped_storage().nbytes() for tensor in shards.values())
    if way == "lazyload":  # again, since the kernel does not count what is read through a mapping
        before = bytes_read()
        with_lazyload(folder, io="pread")
        ratio = (bytes_read() - before) / nbytes(shards)
        Path(f"{folder}-read-{dist.get_rank()}").write_text(str(ratio))
    return {**result, "digest": digest({**shards, **dict(model.named_buffers())})}


def main() -> None:
    options = report.make_comparing_parser(__doc__, repeats=3).parse_args()
    with report.scratch(options) as folder:
        write = partial(write_model, "Mixtral")
        write(folder / "model-tiny", num_hidden_layers=1, hidden_size=64, vocab_size=64)
        title, path = "Mixtral into FSDP2 on three ranks, warm", write(folder / "model")
        results = contest(options, title, "benchmarks.finetune", list(WAYS), path, ranks=RANKS)
        ratios = [float((folder / f"model-read-{rank}").read_text()) for rank in range(RANKS)]
    print("\nBytes read by each rank, over its shards':", ", ".join(f"{r:.3f}" for r in ratios))
    report.finish(options, {**results, "read_ratios": ratios})


if __name__ == "__main__":
    run(main, trial)
