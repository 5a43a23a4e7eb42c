"""Peak host RSS of a torchrun job that fills a GLM-130B model, by torch.load and by lazyload."""

from __future__ import annotations

import argparse
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import torch

from benchmarks import glm, report
from benchmarks.measure import MIB, ROOT, set_cache

LOADERS = ("torch.load", "lazyload")
PRESETS = {
    "4xv100-int4": {"ranks": 4, "saved": glm.DEGREE, "quantize": "int4", "layers": glm.LAYERS},
    "8xv100-int8": {"ranks": 8, "saved": glm.DEGREE, "quantize": "int8", "layers": glm.LAYERS},
}


@contextmanager
def memory_cap(gib: float | None) -> Iterator[list[str]]:
    """A command prefix that runs it in a new cgroup. This needs root."""
    if gib is None:
        yield []
        return
    first = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    folder = Path("/sys/fs/cgroup", f"memory/{first[1]}" if first else "", f"job-{os.getpid()}")
    folder.mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if first else "memory.max")).write_text(
            str(int(gib * 2**30))
        )
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(folder)]
    finally:
        folder.rmdir()


def run_job(options: argparse.Namespace, root: Path, loader: str) -> dict[str, Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--nproc_per_node={options.ranks}", f"--master_port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "-m", "benchmarks.rank"]
    command += [loader, str(root), options.quantize or "none", str(options.concurrency)]
    set_cache(root, options.warm)
    with memory_cap(options.memory_cap) as prefix:
        done = subprocess.run([*prefix, *command], cwd=ROOT, capture_output=True, text=True)
    if done.returncode == 0:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    if loader != "lazyload" and re.search(r"exitcode *: -9", done.stderr):
        return {"failure": "killed: exit code -9"}
    raise SystemExit(f"The job with {loader} failed:\n{done.stderr[-4000:]}")


def print_results(options: argparse.Namespace, results: dict[str, Any]) -> None:
    ranks = [f"rank {rank}" for rank in range(options.ranks)]
    rows = [["loader", "seconds", *ranks, "whole job", "weights"]]
    for loader, result in results.items():
        if "failure" in result:
            rows.append([loader, *["-"] * (len(ranks) + 2), result["failure"]])
        else:
            peaks = map(report.mib, [*result["rank_rss_bytes"], result["job_rss_bytes"]])
            rows.append([loader, f"{result['seconds']:.2f}", *peaks, "equal torch's"])
    sizes = {f"{r['model_bytes'] / MIB:,.0f} MiB" for r in results.values() if "model_bytes" in r}
    place = "on the GPUs" if torch.cuda.is_available() else "in host memory, as there is no GPU"
    cache = "warm" if options.warm else "cold"
    report.print_table(
        f"Each rank's model ({', '.join(sizes)}) is {place}. The cache is {cache}.\n"
        "Peak host RSS beyond the model, in MiB:",
        rows,
    )


def parse_arguments() -> argparse.Namespace:
    parser = report.make_parser(__doc__)
    parser.add_argument("--preset", choices=PRESETS, help="other options override it")
    parser.add_argument("--checkpoint", type=Path, help="an unpacked one, in place of generating")
    parser.add_argument("--layers", type=int, default=1, help="of 432 MiB a shard, after 441 MiB")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--saved", type=int, help="shards to generate: a multiple of --ranks")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--memory-cap", type=float, metavar="GIB", help="for the job; needs root")
    parser.add_argument("--warm", action="store_true", help="read from the page cache")
    parser.set_defaults(**PRESETS.get(parser.parse_args().preset, {}))
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    with report.scratch(options) as folder:
        if options.checkpoint is None:
            print("Generating a checkpoint with GLM-130B's layer shapes...", file=sys.stderr)
            glm.write_checkpoint(
                folder, glm.shard_shapes(options.layers), options.saved or options.ranks
            )
        root = (options.checkpoint or folder).resolve()
        results = {loader: run_job(options, root, loader) for loader in options.loaders}
    print_results(options, results)
    report.finish(options, results)


if __name__ == "__main__":
    main()
