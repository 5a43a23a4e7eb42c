"""The command line on one GLM-130B shard: time, and the peak RSS of the whole process."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Sequence

from benchmarks import glm, report
from benchmarks.measure import ROOT, prime_memory, set_cache

LAZYLOAD = (sys.executable, "-m", "lazyload")
ITERATE = "import lazyload, sys\nfor _ in lazyload.iter_tensors(sys.argv[1], device='cpu'): del _"
PEERS = ("cp and sync", "import torch, alone")
# Linux carries a peak over from the parent through fork and exec, so a small process measures it.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run(command: Sequence[object], checkout: Path | None) -> dict[str, Any]:
    """Python finds lazyload in the working folder first."""
    started = time.perf_counter()
    arguments = [sys.executable, "-S", "-c", MEASURE, *map(str, command)]
    kib = int(subprocess.check_output(arguments, cwd=checkout or ROOT))
    return {"seconds": time.perf_counter() - started, "rss_bytes": kib << 10}


def commands(shard: Path, many: Path, out: Path) -> dict[str, Sequence[object]]:
    convert = (*LAZYLOAD, "convert", "--no-progress", shard, out / "out.safetensors")
    return {
        "cp and sync": ("sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', shard, out / "cp"),
        "convert": convert,
        "convert --quantize int4": (*convert, "--quantize", "int4"),
        "verify": (*LAZYLOAD, "verify", "--no-progress", shard),
        "iter_tensors": (sys.executable, "-c", ITERATE, shard),
        "import torch, alone": (sys.executable, "-c", "import torch"),
        "inspect, 8 x 844 tensors": (*LAZYLOAD, "inspect", many, "--world-size", 4),
    }


def main() -> None:
    parser = report.make_comparing_parser(__doc__, repeats=5)
    parser.add_argument("--layers", type=int, default=3, help="70 is the real size, 29.97 GiB")
    options = parser.parse_args()
    with report.scratch(options) as folder:
        one = glm.write_checkpoint(folder / "one", glm.shard_shapes(options.layers), 1)
        many = glm.write_checkpoint(folder / "many", glm.shard_shapes(glm.LAYERS, 32), glm.DEGREE)
        shard, out = glm.shard_path(one, 0), folder / "out"
        table, shard_bytes = commands(shard, many, out), shard.stat().st_size
        entrants = report.entrants(options, [name for name in table if name not in PEERS], PEERS)
        trials: dict[str, list[Any]] = {entrant.label: [] for entrant in entrants}
        for entrant in report.alternating(entrants, options.repeats):
            out.mkdir()
            set_cache(folder, warm=False)
            os.sync()
            prime_memory(2 * shard_bytes if entrant.way == "cp and sync" else 1 << 30)
            trials[entrant.label].append(run(table[entrant.way], entrant.checkout))
            shutil.rmtree(out)
    results = {name: report.summarize(runs) for name, runs in trials.items()}
    title = f"A shard of {shard_bytes / 2**30:.2f} GiB, cold cache."
    report.print_ways(title, results, "peak RSS, MiB")
    report.finish(options, results)


if __name__ == "__main__":
    main()
