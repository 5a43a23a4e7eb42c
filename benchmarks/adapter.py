"""Merging a LoRA on every linear layer into a model of 1 GiB, from a warm cache to synced files."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, prime_memory, set_cache
from benchmarks.pretrained import write_model

AUTO = transformers.AutoModelForCausalLM
# The second has the MLP width of a 70B model, and factors that are too large to be kept.
CASES = {
    "30 layers, rank 16": (16, {}),
    "2 wide layers, rank 128": (
        128,
        {"num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 28672},
    ),
}


def write_pair(folder: Path, rank: int, **sizes: int) -> Path:
    model = AUTO.from_pretrained(write_model("Llama", folder / "base", **sizes))
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    for parameter in tuned.parameters():
        if parameter.requires_grad:  # sums of these are exact, so that both ways agree in every bit
            parameter.data.copy_(torch.randint(-4, 5, parameter.shape) / 64)
    tuned.save_pretrained(folder / "lora")
    return folder


def merge(way: str, folder: Path) -> None:
    if way == "lazyload":
        lazyload.convert(folder / "base", folder / "out", adapter=folder / "lora")
        return
    tuned = peft.PeftModel.from_pretrained(AUTO.from_pretrained(folder / "base"), folder / "lora")
    tuned.merge_and_unload().save_pretrained(folder / "out")
    with (folder / "out" / "model.safetensors").open("rb") as file:
        os.fsync(file.fileno())


def trial(way: str, root: str) -> dict[str, Any]:
    prime_memory(3 << 30)
    for folder in (Path(root, "tiny"), Path(root, "whole")):  # the first has the imports
        shutil.rmtree(folder / "out", ignore_errors=True)
        set_cache(folder, warm=True)
        with measured() as result:
            merge(way, folder)
    return {**result, "digest": digest(load_file(folder / "out" / "model.safetensors"))}


def main() -> None:
    options, results = report.make_comparing_parser(__doc__, repeats=3).parse_args(), {}
    for title, (rank, sizes) in CASES.items():
        with report.scratch(options) as folder:
            write_pair(folder / "tiny", 2, num_hidden_layers=1, hidden_size=64, vocab_size=64)
            write_pair(folder / "whole", rank, **sizes)
            ways = "lazyload", "peft"
            results[title] = contest(options, title, "benchmarks.adapter", ways, folder)
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
