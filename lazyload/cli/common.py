"""Arguments and printing that several commands share."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from lazyload.api.arguments import CAST_NAMES, Choice, Rules, check_local, parse_path
from lazyload.core.text import printable
from lazyload.errors import CheckpointError, UsageError
from lazyload.formats.side_files import read_json
from lazyload.quantization import SCHEMES
from lazyload.rules import Replicate, Split
from lazyload.storage.local import LOCAL

RULES_FORM = '{"*.up.weight": {"axis": 0, "parts": [1, 1]}, "*.norm.*": "replicate"}'


def add_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="where the weights sit in the payload; '' for all of it")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world-size", type=int, metavar="N", help="reshard to N ranks; 1 merges")
    parser.add_argument(
        "--dtype",
        choices=CAST_NAMES,
        metavar="D",
        help="cast to float16, bfloat16, float32 or float64",
    )
    parser.add_argument("--quantize", choices=SCHEMES, help="quantize the linear layers")
    add_key(parser)
    parser.add_argument("--rules", metavar="FILE", help=f"split rules, as JSON: {RULES_FORM}")
    add_choice(parser)


def add_choice(parser: argparse.ArgumentParser) -> None:
    each: dict[str, Any] = {"action": "append", "metavar": "GLOB"}
    parser.add_argument("--include", help="take only these stored names; may be repeated", **each)
    parser.add_argument("--exclude", help="leave these out; may be repeated", **each)
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        metavar=("REGEX", "NEW"),
        help="applied in order; may be repeated",
    )
    parser.add_argument("--variant", help="such as fp16, for model.fp16.safetensors")


def read_choice(options: argparse.Namespace) -> Choice:
    rules, rename = read_rules(options.rules), dict(options.rename or ())
    return Choice(options.key, rules, options.include, options.exclude, rename, options.variant)


def add_progress(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-progress",
        dest="progress",
        action="store_false",
        default=None,
        help="show no progress",
    )


def read_rules(path: str | None) -> Rules | None:
    if path is None:
        return None
    check_local("--rules", path)
    try:
        table = read_json(LOCAL.stat(parse_path(path)))
    except CheckpointError as error:
        raise UsageError(f"--rules: {error}") from None
    return {pattern: _parse_rule(path, pattern, value) for pattern, value in table.items()}


def _parse_rule(path: str, pattern: str, value: Any) -> Split | Replicate:
    if value == "replicate":
        return Replicate()
    try:
        return Split(**value)
    except (TypeError, UsageError):
        raise UsageError(
            f"{path}: the rule for {pattern!r} is not valid. A rules file looks like\n  "
            f"{RULES_FORM}"
        ) from None


def print_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells)]
    for row in cells:
        print(
            "  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, align, widths)).rstrip()
        )
