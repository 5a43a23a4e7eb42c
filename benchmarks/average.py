"""The average of two torch.save files of 1.7 GiB in bfloat16, written to a third and synced."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable

import torch
from safetensors.torch import load_file, save_file

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, prime_memory, set_cache

SHAPES = [(4096, 4096)] * 4 + [(11008, 4096), (11008, 4096), (4096, 11008), (4096,), (4096,)]
LAYERS, VOCABULARY = 4, 25_000


def save_and_sync(state: dict[str, torch.Tensor], path: Path) -> None:
    save_file(state, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


WAYS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "lazyload": (lazyload.load, lazyload.save),
    "torch.load": (torch.load, save_and_sync),
    "torch.load, mmap": (lambda path: torch.load(path, mmap=True), save_and_sync),
}


def average(way: str, folder: Path) -> Path:
    (load, save), path = WAYS[way], folder / "average.safetensors"
    a, b = load(folder / "a.pt"), load(folder / "b.pt")
    save({k: (a[k] + b[k]) / 2 for k in a}, path)
    return path


def trial(way: str, name: str, cache: str) -> dict[str, Any]:
    """Imports count too: nothing is run beforehand."""
    folder = Path(name)
    set_cache(folder, warm=cache == "warm")
    prime_memory(3 * (folder / "a.pt").stat().st_size)
    with measured() as result:
        path = average(way, folder)
    result["digest"] = digest(load_file(path))
    path.unlink()
    return result


def write_checkpoint(path: Path) -> None:
    shapes = [(VOCABULARY, 4096), *SHAPES * LAYERS]
    values = {shape: torch.randn(shape).bfloat16() for shape in set(shapes)}
    torch.save({f"{n}.weight": values[own].roll(n) for n, own in enumerate(shapes)}, path)


def main() -> None:
    options = report.make_comparing_parser(__doc__, repeats=3).parse_args()
    results = {}
    with report.scratch(options) as folder:
        for name in ("a.pt", "b.pt"):
            write_checkpoint(folder / name)
        for cache in ("warm", "cold"):
            title = f"Averaging two files, {cache}"
            results[title] = contest(
                options, title, "benchmarks.average", list(WAYS), folder, cache
            )
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
