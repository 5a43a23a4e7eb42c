"""lazyload beside its peers, on one GLM-130B shard and on many small tensors."""

from __future__ import annotations

import argparse
import math
import sys
import time
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterable, NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks import glm, report
from benchmarks.loaders import LIMITS, LOADERS
from benchmarks.measure import digest, in_fresh_process, set_cache
from benchmarks.mount import NoMount, slow_mount
from benchmarks.report import Entrant


class Case(NamedTuple):
    title: str
    files: str
    device: str
    destination: str
    cache: str
    dtype: str = "float16"  # the model's
    busy_processes: int = 0
    delay_ms: int = 0


CASES = {
    "new-warm": Case("To new CPU tensors, warm cache", "shard", "cpu", "new", "warm"),
    "new-cold": Case("To new CPU tensors, cold cache", "shard", "cpu", "new", "cold"),
    "model-warm": Case("Into an existing model, warm cache", "shard", "cpu", "model", "warm"),
    "model-cold": Case("Into an existing model, cold cache", "shard", "cpu", "model", "cold"),
    **{
        f"cast-{name}": Case(
            f"Into a {dtype} model, warm cache", "shard", "cpu", "model", "warm", dtype
        )
        for name, dtype in (("bf16", "bfloat16"), ("fp32", "float32"))
    },
    **{
        f"slow-{ms}": Case(
            f"Into a model, {ms} ms a read", "shard", "cpu", "model", "cold", delay_ms=ms
        )
        for ms in (1, 5, 20)
    },
    **{
        f"busy-{cache}": Case(
            f"Into a {dtype} model beside 12 busy processes, {cache} cache",
            "shard",
            "cpu",
            "model",
            cache,
            dtype,
            12,
        )
        for cache, dtype in (("warm", "float16"), ("cold", "float16"), ("half", "bfloat16"))
    },
    "small": Case("50,000 small tensors, warm cache", "small", "cpu", "new", "warm"),
    "gpu-warm": Case("To a GPU, warm cache", "shard", "cuda:0", "new", "warm"),
    "gpu-cold": Case("To a GPU, cold cache", "shard", "cuda:0", "new", "cold"),
}
# lazyload's time, or that of the way before ": ", is at most this multiple of another's.
TARGETS = {
    "new-warm": {"torch.load": 1 / 3, "safetensors, mmap": 2 / 3},
    "new-cold": {"bare direct reads": 1 / 0.85},
    "model-warm": {"safetensors, mmap": 1.3, "lazyload, verify=False: safetensors, mmap": 1.0},
    "model-cold": {"Run:ai streamer": 0.9, "bare direct reads": 1.05},
    "cast-bf16": {"safetensors, mmap": 1.0},
    "cast-fp32": {"safetensors, mmap": 1.0},
    "slow-20": {"Run:ai streamer": 0.75},
    "small": {"torch.load": 1 / 4, "lazyload, safetensors: safetensors, mmap": 1.0},
}
FAR_BEHIND = 2.5  # a peer that takes this multiple of lazyload's time is not tried again
COLUMNS = {
    "peak RSS": "rss_bytes",
    "anonymous": "anonymous_bytes",
    "file-backed": "file_backed_bytes",
    "cache added": "cache_added_bytes",
}


def small_tensors(count: int) -> glm.Tensors:
    """Of 4 KiB each."""
    rows = torch.randn(count, 32, 64, generator=torch.Generator().manual_seed(0)).half()
    return {f"layers.{n // 10}.part{n % 10}.weight": row.clone() for n, row in enumerate(rows)}


def write_files(stem: Path, tensors: glm.Tensors, formats: set[str]) -> None:
    torch.save({"module": tensors}, stem.with_suffix(".pt"))
    apart = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(apart, stem.with_suffix(".safetensors"))
    if "tensorizer" in formats and stem.name != "small":
        from tensorizer import TensorSerializer

        serializer = TensorSerializer(str(stem.with_suffix(".tensorizer")))
        serializer.write_state_dict(apart)
        serializer.close()
    set_cache(stem.parent, warm=False)  # so that every format is cached by the same reads


def ways_of(case: Case, loaders: Iterable[str]) -> tuple[list[str], list[str]]:
    """Ours, and the peers with the hardware's limits."""
    left_out = ["lazyload, safetensors", "torch.load, defaults"]
    if case.files == "small":  # tensorizer's writer can't hold so many names
        left_out = ["lazyload, verify=False", "tensorizer"]
    if case.delay_ms:  # the others read a little at a time, and would take many minutes
        left_out = [
            n for n in loaders if not n.startswith(("lazyload", "Run:ai", "fastsafetensors"))
        ]
    if case.busy_processes:  # only our memory is of interest
        left_out = [name for name in loaders if name != "lazyload"]
    limits = []
    if case.cache == "cold" and not (case.delay_ms or case.busy_processes):
        limits.append("bare direct reads")
    if case.device != "cpu":
        limits.append("bare pinned copy")
    chosen = [name for name in loaders if name not in left_out]
    ours = [name for name in chosen if name.startswith("lazyload")]
    return ours, [*(name for name in chosen if name not in ours), *limits]


def run_case(
    case: Case, stem: Path, expected: int, entrants: list[Entrant], repeats: int, seconds: float
) -> dict[str, Any]:
    """After the first round, none is begun that would take the case past `seconds`."""
    trials: dict[Entrant, list[Any]] = {entrant: [] for entrant in entrants}
    started = time.monotonic()
    for repeat in range(repeats):
        if repeat and (time.monotonic() - started) / repeat * (repeat + 1) > seconds:
            print(f"There was time for {repeat} of {repeats} rounds.", file=sys.stderr)
            break
        for entrant in list(trials)[:: -1 if repeat % 2 else 1]:
            name, checkout = entrant
            if repeat and not name.startswith("lazyload"):
                first, ours = trials[entrant][0], trials[Entrant("lazyload")][0]
                if first["seconds"] > FAR_BEHIND * ours["seconds"]:
                    continue
            path = stem.with_suffix(f".{(LOADERS.get(name) or LIMITS[name]).format}")
            arguments = name, path, *case[2:7]
            try:
                trial = in_fresh_process("benchmarks.trial", *arguments, checkout=checkout)
            except ChildProcessError as error:
                if name.startswith("lazyload"):
                    raise
                print(f"{name} is left out, since it fails here: {error}", file=sys.stderr)
                del trials[entrant]
                continue
            if name not in LIMITS and trial["digest"] != expected:
                raise SystemExit(f"{entrant.label} gave other weights than were saved.")
            trials[entrant].append(trial)
    return {entrant.label: report.summarize(runs) for entrant, runs in trials.items()}


def print_case(case: Case, results: dict[str, Any]) -> None:
    rows: list[list[str]] = [["loader", "seconds", "range", "x lazyload", *COLUMNS]]
    seconds = {name: result["seconds"] for name, result in results.items()}
    for name, result in results.items():
        times = [f"{seconds[name]:.3f}", report.spread(result)]
        ratio = f"{seconds[name] / seconds['lazyload']:.2f}"
        rows.append([name, *times, ratio, *(report.mib(result[key]) for key in COLUMNS.values())])
    report.print_table(f"{case.title}. Memory is in MiB beyond the destination.", rows)
    targets = next((TARGETS[key] for key in TARGETS if CASES[key] == case), {})
    if case.device != "cpu":
        slower = max((name for name in seconds if name in LIMITS), key=seconds.__getitem__)
        peers = [name for name in seconds if name in LOADERS and not name.startswith("lazyload")]
        targets = {slower: 1 / 0.85, **dict.fromkeys(peers, 1.0)}
    lines = []
    for pair, most in targets.items():
        ours, other = pair.split(": ") if ": " in pair else ("lazyload", pair)
        if ours in seconds and other in seconds:
            share = seconds[ours] / seconds[other]
            verdict = "met" if share <= most else "**missed**"
            lines.append(f"- {ours} / {other}: {share:.2f}. Target: {most:.2f} at most, {verdict}.")
    if lines:
        print("", *lines, sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = report.make_comparing_parser(__doc__, repeats=5)
    parser.add_argument("--layers", type=int, default=3, help="of 432 MiB, after 441 MiB")
    parser.add_argument("--seconds", type=float, default=math.inf, help="for a case's repeats")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--chart", type=Path, help="draw the chart, as .svg or .png")
    return parser.parse_args()


def main() -> None:
    options, loaders = parse_arguments(), {}
    for name in dict.fromkeys(["lazyload", *options.peers]):
        if options.no_peers and not name.startswith("lazyload"):
            continue
        if all(find_spec(module.partition(".")[0]) for module in LOADERS[name].modules):
            loaders[name] = LOADERS[name]
        else:
            print(f"{name} is not installed. `pip install '.[peers]'` adds it.", file=sys.stderr)
    cases = [CASES[key] for key in options.cases]
    if not torch.cuda.is_available() and any(case.device != "cpu" for case in cases):
        print("There is no GPU here, so only the CPU's cases run.", file=sys.stderr)
        cases = [case for case in cases if case.device == "cpu"]

    makers = {
        "shard": lambda: glm.random_shard(glm.shard_shapes(options.layers)),
        "small": lambda: small_tensors(50_000),
    }
    results, formats = {}, {loader.format for loader in loaders.values()}
    with report.scratch(options) as folder:
        kinds = {case.files for case in cases}
        expected = {}
        for kind in kinds:
            tensors = makers[kind]()
            write_files(folder / kind, tensors, formats)
            for dtype in {case.dtype for case in cases if case.files == kind}:
                cast = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
                expected[kind, dtype] = digest(cast)
            del tensors, cast
        for case in cases:
            try:
                mount = slow_mount(folder, case.delay_ms) if case.delay_ms else nullcontext(folder)
                with mount as root:
                    if case.delay_ms:  # so that the delay is all that the mount adds
                        for format in formats.intersection(("pt", "safetensors")):
                            set_cache(folder / f"{case.files}.{format}", warm=True)
                    results[case.title] = run_case(
                        case,
                        root / case.files,
                        expected[case.files, case.dtype],
                        report.entrants(options, *ways_of(case, loaders)),
                        options.repeats,
                        options.seconds,
                    )
            except NoMount as reason:
                print(f"\n{case.title}: skipped, since {reason}.")
                continue
            print_case(case, results[case.title])
    report.finish(options, results)
    if options.chart:
        from benchmarks.chart import draw

        draw(results, options.chart)


if __name__ == "__main__":
    main()
