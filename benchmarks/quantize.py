"""What quantizing adds to a merge of two of GLM-130B's shards into a model, from a warm cache."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import lazyload
from benchmarks import glm, report
from benchmarks.contest import TRIAL, run
from benchmarks.loaders import torch_load
from benchmarks.measure import digest, in_fresh_process, measured, set_cache

MERGED = 2
BITS = {"16 bits": 0, "8 bits": 8, "4 bits": 4}


def empty_model(layers: int, shrink: int, bits: int) -> torch.nn.Module:
    return glm.empty_model(glm.shard_shapes(layers, shrink), MERGED, bits, torch.device("cpu"))


def trial(way: str, root: str, layers: str, shrink: str) -> dict[str, Any]:
    model = empty_model(int(layers), int(shrink), BITS[way])
    quantize = f"int{BITS[way]}" if BITS[way] else None
    for rank in range(MERGED):
        set_cache(glm.shard_path(Path(root), rank), warm=True)
    for _ in range(2):  # the first has the imports
        with measured() as result:
            lazyload.load_into(model, root, 0, world_size=glm.DEGREE // MERGED, quantize=quantize)
    return {**result, "digest": digest(model.state_dict())}


def digest_by_torch(root: Path, layers: int, shrink: int, bits: int) -> int:
    state = empty_model(layers, shrink, bits).state_dict()
    shards = [torch_load(glm.shard_path(root, rank), mmap=True) for rank in range(MERGED)]
    glm.merge_into(state, shards, bits)
    return digest(state)


def main() -> None:
    parser = report.make_comparing_parser(__doc__, repeats=5)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--shrink", type=int, default=1, help="divides the layers' widths")
    options = parser.parse_args()
    entrants, size = report.entrants(options, BITS), (options.layers, options.shrink)
    trials: dict[str, list[Any]] = {entrant.label: [] for entrant in entrants}
    with report.scratch(options) as folder:
        root = glm.write_checkpoint(folder, glm.shard_shapes(*size), glm.DEGREE)
        expected = {way: digest_by_torch(root, *size, bits) for way, bits in BITS.items()}
        for entrant in report.alternating(entrants, options.repeats):
            arguments = TRIAL, 0, 1, folder, entrant.way, root, *size
            found = in_fresh_process("benchmarks.quantize", *arguments, checkout=entrant.checkout)
            if found["digest"] != expected[entrant.way]:
                raise SystemExit(f"lazyload and torch disagree at {entrant.label}.")
            trials[entrant.label].append(found)
    results = {label: report.summarize(runs) for label, runs in trials.items()}
    report.print_ways("8 ranks to 4, into a model", results, "MiB beyond the model")
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
