from __future__ import annotations

import argparse
import json
from collections import Counter
from typing import Any

from lazyload.api.arguments import open_catalog, parse_target
from lazyload.cli import common
from lazyload.core.collector import collector_paused
from lazyload.core.limits import GIB
from lazyload.core.text import counted, listing, log, size, without_numbers
from lazyload.planning.catalog import Catalog
from lazyload.planning.omissions import log_notes
from lazyload.planning.specs import Target, distinct, distinct_bytes
from lazyload.resources.gpus import describe_gpus

SUMMARY = "describe a checkpoint from its headers, and say whether it fits the GPUs"
EXAMPLES = """\
  lazyload inspect glm-130b-sat --world-size 4 --quantize int4
  lazyload inspect Qwen3-32B --quantize w4a16
  lazyload inspect model.pt --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint's folder, file or tar")
    common.add_options(parser, *common.WEIGHTS_OPTIONS)
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor")


def run(options: argparse.Namespace) -> int:
    target = parse_target(vars(options))
    with collector_paused():
        catalog = open_catalog(options.path, common.read_options(options))
        log_notes(catalog.layout)
        report = _describe(catalog)
        if target != Target():
            report["target"] = _size_up(catalog, target)
    print(json.dumps(report, indent=2)) if options.json else _print(report)
    return 0


def _describe(catalog: Catalog) -> dict[str, Any]:
    layout = catalog.layout
    ranks = [catalog.specs(rank, Target()) for rank in range(catalog.degree(Target()))]
    dtypes: Counter[str] = Counter()
    for specs in ranks:
        for spec in distinct(specs):
            dtypes[spec.dtype.name] += spec.nbytes
    return {
        "path": layout.name,
        "family": layout.family,
        "world_size": layout.world_size,
        "quantize": catalog.quantization,
        "key": layout.probe.key,
        "passed_over": dict(layout.probe.passed_over),
        "total_bytes": sum(dtypes.values()),
        "rank_bytes": list(map(distinct_bytes, ranks)),
        "dtype_bytes": dict(dtypes.most_common()),
        "tensors": {
            name: {"dtype": spec.dtype.name, "shape": spec.shape, "nbytes": spec.nbytes}
            for name, spec in ranks[0].items()
        },
    }


def _size_up(catalog: Catalog, target: Target) -> dict[str, Any]:
    ranks = range(catalog.degree(target))
    alike = len(ranks) != catalog.layout.world_size  # resharding gives all ranks the same shapes
    nbytes = max(distinct_bytes(catalog.specs(n, target)) for n in ([0] if alike else ranks))
    model = catalog.compressed(target) if target.is_compressed else None
    for note in model.notes if model else ():
        log.warning("%s: %s", catalog.name, note)
    gpus = describe_gpus(False)["gpus"]
    free = [gpu["free_bytes"] for gpu in gpus if not gpu["error"]]
    return {
        "world_size": len(ranks),
        "dtype": target.dtype and target.dtype.name,
        "quantize": target.quantize,
        **({"not_quantized": model.left} if model else {}),
        "bytes_per_gpu": nbytes,
        "gpu_free_bytes": free,
        "gpu_errors": {gpu["index"]: gpu["error"] for gpu in gpus if gpu["error"]},
        "fits": sum(free_bytes >= nbytes for free_bytes in free) >= len(ranks) if free else None,
    }


def _print(report: dict[str, Any]) -> None:
    dtypes = ", ".join(f"{name} ({size(nbytes)})" for name, nbytes in report["dtype_bytes"].items())
    tensors = counted(len(report["tensors"]), "tensor")
    rows = [
        ("path", report["path"]),
        ("family", report["family"] + (f", {report['quantize']}" if report["quantize"] else "")),
        (
            "degree",
            f"{counted(report['world_size'], 'rank')} of {tensors}",
        ),
        ("size", f"{size(report['total_bytes'])}, {size(max(report['rank_bytes']))} a rank"),
        ("dtypes", dtypes),
    ]
    if report["key"]:
        rows.append(("key", report["key"]))
    if report["passed_over"]:
        rows.append(
            ("passed over", listing(f"{k} ({n})" for k, n in report["passed_over"].items()))
        )
    common.print_table(rows, "<<")

    folded: dict[tuple[Any, ...], list[str]] = {}
    for name, info in report["tensors"].items():
        folded.setdefault((without_numbers(name), *info.values()), []).append(name)
    table = [("tensor", "count", "dtype", "shape", "each")]
    for (pattern, dtype, shape, nbytes), names in folded.items():
        label = pattern if len(names) > 1 else names[0]
        table.append((label, str(len(names)), dtype, str(list(shape)), size(nbytes)))
    print()
    common.print_table(table, "<><<>")
    if "target" in report:
        print()
        _print_fit(report["target"])


def _print_fit(target: dict[str, Any]) -> None:
    nbytes, free = target["bytes_per_gpu"], target["gpu_free_bytes"]
    kind = "".join(f", {target[key]}" for key in ("dtype", "quantize") if target[key])
    exact = f" ({size(nbytes)})" if nbytes < GIB else ""
    print(
        f"On {counted(target['world_size'], 'GPU')}{kind}: {nbytes / GIB:.2f} GiB per GPU{exact}."
    )
    for index, error in target["gpu_errors"].items():
        print(f"GPU {index} can't be used: {error}")
    if not free:
        print("No usable GPU was found here, so the fit is not checked.")
        return
    present = f"{counted(len(free), 'GPU')} here, with {listing(map(size, free))} free"
    verdict = "The weights fit" if target["fits"] else "The weights do not fit"
    print(f"{verdict} the {present}. Running the model needs more memory.")
