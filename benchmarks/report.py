"""The options, the scratch folder and the output that every benchmark has."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import statistics
import sys
import tempfile
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

from benchmarks.measure import MIB, ROOT

PACKAGES = (
    "torch",
    "safetensors",
    "fastsafetensors",
    "runai-model-streamer",
    "tensorizer",
    "s3torchconnector",
    "transformers",
)
OTHER = ", other checkout"
T = TypeVar("T")


class Entrant(NamedTuple):
    way: str
    checkout: Path | None = None  # whose lazyload to use, if not this one's

    @property
    def label(self) -> str:
        return f"{self.way}{OTHER}" if self.checkout else self.way


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build", help="on the disk to be measured"
    )
    parser.add_argument("--json", type=Path, help="also write the figures and the hardware here")
    return parser


def make_comparing_parser(description: str | None, repeats: int) -> argparse.ArgumentParser:
    parser = make_parser(description)
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument(
        "--against", type=_built_checkout, metavar="FOLDER", help="also measure this checkout"
    )
    parser.add_argument("--no-peers", action="store_true", help="measure only lazyload")
    return parser


def _built_checkout(text: str) -> Path:
    if not any(Path(text).glob("lazyload/_native*.so")):
        raise argparse.ArgumentTypeError(
            f"{text} is no built checkout. Run `python setup.py build_ext --inplace` there."
        )
    return Path(text).resolve()


def entrants(
    options: argparse.Namespace, ours: Iterable[str], peers: Iterable[str] = ()
) -> list[Entrant]:
    """Each of our ways in each checkout, and then the peers."""
    checkouts = [None, options.against] if options.against else [None]
    chosen = [Entrant(way, checkout) for way in ours for checkout in checkouts]
    return chosen if options.no_peers else [*chosen, *map(Entrant, peers)]


def alternating(items: Sequence[T], repeats: int) -> list[T]:
    """Every second round runs backwards, so that a drift in the machine's speed favours none."""
    return [item for repeat in range(repeats) for item in items[:: -1 if repeat % 2 else 1]]


@contextmanager
def scratch(options: argparse.Namespace) -> Iterator[Path]:
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.folder.resolve()) as folder:
        yield Path(folder)


def hardware() -> dict[str, Any]:
    import torch

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {d.metadata["Name"].replace("_", "-"): d.version for d in metadata.distributions()}
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30),
        "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def describe(machine: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {value or 'none'}" for key, value in machine.items())


def summarize(trials: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The median time, and the worst of every count of bytes."""
    seconds = [trial["seconds"] for trial in trials]
    worst = {key: max(trial[key] for trial in trials) for key in trials[0] if "_bytes" in key}
    return {"seconds": statistics.median(seconds), "all_seconds": seconds, **worst}


def spread(summary: Mapping[str, Any]) -> str:
    seconds = summary["all_seconds"]
    return f"{min(seconds):.2f}-{max(seconds):.2f}" if len(seconds) > 1 else "one trial"


def mib(nbytes: float) -> str:
    return f"{max(nbytes, 0) / MIB:,.0f}"


def print_table(title: str, rows: Sequence[Sequence[object]]) -> None:
    """As Markdown. The first row is the header."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * (width - 1) + (":" if n else "-") for n, width in enumerate(widths)])
    print(f"\n{title}\n")
    for first, *rest in cells:
        padded = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(padded)} |", flush=True)


def print_ways(title: str, results: Mapping[str, Any], memory: str) -> None:
    """Times are also given as multiples of the first way's."""
    first = next(iter(results))
    columns = {"rss_bytes": memory, "dirty_bytes": "MiB dirty"}
    columns = {key: label for key, label in columns.items() if key in results[first]}
    rows = [["way", "seconds", "range", f"x {first}", *columns.values()]]
    for way, result in results.items():
        seconds, ratio = result["seconds"], result["seconds"] / results[first]["seconds"]
        times = [f"{seconds:.3f}", spread(result), f"{ratio:.2f}"]
        rows.append([way, *times, *(mib(result[key]) for key in columns)])
    print_table(title, rows)


def _compared(results: Mapping[str, Any], case: str = "") -> Iterator[list[str]]:
    for name, ours in results.items():
        if "seconds" not in ours:
            yield from _compared(ours, f"{case}{name}: ")
        elif other := results.get(f"{name}{OTHER}"):
            times = [f"{ours['seconds']:.3f}", f"{other['seconds']:.3f}"]
            memory = [mib(ours["rss_bytes"]), mib(other["rss_bytes"])]
            yield [f"{case}{name}", *times, f"{ours['seconds'] / other['seconds']:.2f}", *memory]


def finish(options: argparse.Namespace, results: Any) -> None:
    if getattr(options, "against", None):
        header = ["case", "seconds", "other", "ratio", "MiB", "other"]
        print_table(f"This checkout beside {options.against}", [header, *_compared(results)])
    machine = hardware()
    print(f"\n{describe(machine)}", file=sys.stderr)
    if options.json:
        text = json.dumps({"hardware": machine, "results": results}, indent=1)
        options.json.write_text(f"{text}\n")


if __name__ == "__main__":
    print(describe(hardware()))
