"""What a slice of a lazy tensor costs: memory for a large one, and time for each small one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, set_cache

WAYS = ("lazyload", "safetensors")
ROWS, COLUMNS, COUNT = 8192, 12288, 100_000


def trial(way: str, path: str, case: str) -> dict[str, Any]:
    set_cache(Path(path), warm=True)
    state: Any = lazyload.lazy_state_dict(path)
    if way == "safetensors":
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in state}
    if case == "columns":
        rows, columns = state["w"].shape
        target = torch.ones(rows, columns // 2)
        with measured() as result:
            target.copy_(state["w"][:, columns // 2 :])
        return {**result, "digest": digest({"": target})}
    target = torch.ones(len(state), 16, 64, dtype=torch.float16)
    pairs = list(zip(target, (state[name] for name in sorted(state))))
    pairs[0][0].copy_(pairs[0][1].narrow(0, 0, 16))  # starts the engine
    with measured() as result:
        for part, tensor in pairs:
            part.copy_(tensor.narrow(0, 16, 16))
    return {**result, "digest": digest({"": target})}


def bare_reads(path: Path) -> float:
    with path.open("rb") as file, measured() as result:
        buffer = [bytearray(2048)]
        for n in range(COUNT):
            os.preadv(file.fileno(), buffer, n * 4096)
    return float(result["seconds"])


def main() -> None:
    options, results = report.make_comparing_parser(__doc__, repeats=3).parse_args(), {}
    with report.scratch(options) as folder:
        path = folder / "a.safetensors"
        save_file({"w": torch.rand(ROWS, COLUMNS).half()}, path)
        title = "Half the columns of 192 MiB, cast to float32"
        results["columns"] = contest(options, title, "benchmarks.slices", WAYS, path, "columns")
        save_file(
            {f"{n:06}": t.clone() for n, t in enumerate(torch.rand(COUNT, 32, 64).half())}, path
        )
        title = f"Half of each of {COUNT:,} tensors of 4 KiB"
        results["many"] = many = contest(options, title, "benchmarks.slices", WAYS, path, "many")
        each = (many["lazyload"]["seconds"] - bare_reads(path)) / COUNT
        print(f"\nA narrow and a copy take {each * 1e6:.1f} µs beyond a bare read.")
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
