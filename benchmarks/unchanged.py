"""A script that was written for torch.load, with and without `lazyload run`."""

from __future__ import annotations

import argparse
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Sequence

import torch

from benchmarks import glm, report
from benchmarks.job import memory_cap
from benchmarks.measure import MIB, ROOT, digest, nbytes, set_cache

WAYS = {"lazyload run": ["-m", "lazyload", "run"], "python": []}
SCRIPT = ["-m", "benchmarks.unchanged_script"]
RANKS, SAMPLES = 4, 2000


def start(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)


def result_of(done: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} failed:\n{done.stderr[-4000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def compare(case: str, folder: Path, repeats: int) -> dict[str, Any]:
    """A script that gives no time of its own is timed whole."""
    trials: dict[str, list[Any]] = {way: [] for way in WAYS}
    for _ in range(repeats):
        for way, words in WAYS.items():
            set_cache(folder, warm=True)
            started = time.perf_counter()
            result = result_of(start([sys.executable, *words, *SCRIPT, case, folder]))
            trials[way].append({"seconds": time.perf_counter() - started, **result})
    if len({trial["digest"] for runs in trials.values() for trial in runs}) > 1:
        raise SystemExit(f"{case}: the results differ.")
    return {way: report.summarize(runs) for way, runs in trials.items()}


def shard(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    shapes = glm.shard_shapes(3)
    (folder / "shapes.json").write_text(json.dumps(shapes))
    torch.save({"model": glm.random_shard(shapes), "step": 49300}, folder / "model.pt")
    results = compare("shard", folder, options.repeats)
    rows = [
        [way, f"{result['seconds']:.2f}", report.spread(result), report.mib(result["rss_bytes"])]
        for way, result in results.items()
    ]
    report.print_table(
        'model.load_state_dict(torch.load(f)["model"]) on a 1.7 GiB shard, warm',
        [["way", "seconds", "range", "MiB beyond the model"], *rows],
    )
    return results


def samples(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    for index in range(SAMPLES):
        torch.save({"image": torch.rand(3, 64, 64), "label": index}, folder / f"{index}.pt")
    results = compare("samples", folder, options.repeats)
    rows = [[way, f"{each['seconds']:.2f}", report.spread(each)] for way, each in results.items()]
    report.print_table(
        f"A whole script that loads {SAMPLES:,} files of 48 KiB",
        [["way", "seconds", "range"], *rows],
    )
    return results


def job(folder: Path, way: str, prefix: Sequence[str] = ()) -> subprocess.CompletedProcess[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--nproc_per_node={RANKS}", f"--master_port={probe.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
    set_cache(folder, warm=False)  # so that the cap counts the page cache too
    return start([*prefix, *torchrun, *WAYS[way], *SCRIPT, "rank", folder])


def capped(folder: Path, _: argparse.Namespace) -> dict[str, Any]:
    """The cap has room for the interpreters, the model, and half of a second copy."""
    shapes = glm.shard_shapes(1, shrink=2)
    glm.write_checkpoint(folder, shapes, RANKS)
    (folder / "shapes.json").write_text(json.dumps(shapes))
    digests = [digest(glm.random_shard(shapes, rank)) for rank in range(RANKS)]
    model_bytes = RANKS * nbytes(glm.random_shard(shapes))
    cap_bytes = result_of(job(folder, "lazyload run"))["anonymous_bytes"] + model_bytes // 2

    results: dict[str, Any] = {}
    rows = [["way", "outcome", "MiB of the job that can't be reclaimed"]]
    with ExitStack() as stack:
        try:
            prefix = stack.enter_context(memory_cap(cap_bytes / 2**30))
            limit = f"under a cap of {cap_bytes / MIB:,.0f} MiB"
        except OSError as error:
            prefix, limit = [], f"with no cap, since that needs root ({error.strerror})"
        for way in reversed(WAYS):
            done = job(folder, way, prefix)
            is_killed = done.returncode == -9 or re.search(r"exitcode *: -9", done.stderr)
            if way == "python" and is_killed:
                results[way] = {"failure": "killed: exit code -9"}
                rows.append([way, "killed: exit code -9", "-"])
                continue
            results[way] = result_of(done)
            if results[way]["digests"] != digests:
                raise SystemExit(f"With {way}, the weights differ from the saved ones.")
            rows.append([way, "weights as saved", report.mib(results[way]["anonymous_bytes"])])
    report.print_table(
        f"{RANKS} ranks of an unchanged script on torch {torch.__version__} load "
        f"{model_bytes / MIB:,.0f} MiB, {limit}",
        rows,
    )
    return results


CASES = {"shard": shard, "samples": samples, "capped": capped}


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["shard", "samples"])
    parser.add_argument("--repeats", type=int, default=5)
    options, results = parser.parse_args(), {}
    for name in options.cases:
        with report.scratch(options) as folder:
            results[name] = CASES[name](folder, options)
    report.finish(options, results)


if __name__ == "__main__":
    main()
