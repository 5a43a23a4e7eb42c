"""vLLM's load_weights on two tensor-parallel ranks. Run it where `make test-vllm` put vLLM."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, set_cache
from benchmarks.mount import NoMount, slow_mount
from benchmarks.pretrained import MODELS, write_model
from benchmarks.vllm_model import vllm_model

DELAY_MS = 5


def trial(way: str, folder: str, cache: str) -> dict[str, Any]:
    with vllm_model(Path(folder), load_format=way, tensor_parallel_size=2) as (model, load):
        set_cache(Path(folder), cache == "warm")
        dist.barrier()
        with measured() as result:
            load()
    return {**result, "digest": digest(dict(model.named_parameters()))}


def main() -> None:
    options, results = report.make_comparing_parser(__doc__, repeats=3).parse_args(), {}
    once = Namespace(**{**vars(options), "repeats": 1})  # the slow mount takes long
    entrants = "benchmarks.vllm_load", ("lazyload", "auto")
    for name in MODELS:
        with report.scratch(options) as folder:
            write_model(name, folder)
            results[name] = contest(options, f"{name}, warm", *entrants, folder, "warm", ranks=2)
            try:
                with slow_mount(folder, DELAY_MS) as mount:
                    title = f"{name}, {DELAY_MS} ms a read"
                    results[title] = contest(once, title, *entrants, mount, "cold", ranks=2)
            except NoMount as reason:
                print(f"The slow mount is skipped, since {reason}.")
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
