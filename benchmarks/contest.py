"""Ways of doing one thing, in turns, each in fresh processes that form a gloo group."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, Sequence

from benchmarks import report
from benchmarks.measure import in_fresh_process

TRIAL = "--trial"


def contest(
    options: argparse.Namespace,
    title: str,
    module: str,
    ways: Sequence[str],
    *arguments: object,
    ranks: int = 1,
) -> dict[str, Any]:
    """The slowest rank's time, and the largest rank's memory. All ways must give one result.

    The first way is ours, and the others are peers.
    """
    entrants = report.entrants(options, ways[:1], ways[1:])
    trials: dict[str, list[Any]] = {entrant.label: [] for entrant in entrants}
    for entrant in report.alternating(entrants, options.repeats):
        start = partial(in_fresh_process, module, TRIAL, checkout=entrant.checkout)
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool:
            started = [
                pool.submit(start, rank, ranks, folder, entrant.way, *arguments)
                for rank in range(ranks)
            ]
            found = [future.result() for future in started]
        keys = [key for key in found[0] if key == "seconds" or key.endswith("_bytes")]
        worst = {key: max(each[key] for each in found) for key in keys}
        trials[entrant.label].append({**worst, "digest": tuple(each["digest"] for each in found)})
    if len({trial["digest"] for runs in trials.values() for trial in runs}) > 1:
        raise SystemExit(f"{title}: the results differ.")
    results = {label: report.summarize(runs) for label, runs in trials.items()}
    report.print_ways(title, results, "MiB beyond the weights")
    return results


def run(main: Callable[[], None], trial: Callable[..., dict[str, Any]]) -> None:
    """A benchmark's entry: itself, or one rank of one of its trials."""
    if sys.argv[1:2] != [TRIAL]:
        return main()
    import torch.distributed as dist

    rank, ranks, folder, *arguments = sys.argv[2:]
    if int(ranks) > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo", f"file://{folder}/store", rank=int(rank), world_size=int(ranks)
        )
    result = trial(*arguments)
    if int(ranks) > 1:
        dist.barrier()
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # gloo may abort in its destructors
