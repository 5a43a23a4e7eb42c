"""Arguments and printing that several commands share."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from lazyload.api.arguments import CAST_NAMES, check_local, parse_path
from lazyload.api.options import OPTIONS, Rules, SourceOptions, names_in
from lazyload.core.text import printable
from lazyload.errors import CheckpointError, UsageError
from lazyload.formats.side_files import read_json
from lazyload.quantization import SCHEMES
from lazyload.rules import Replicate, Split
from lazyload.storage.local import LOCAL

RULES_EXAMPLE = '{"*.up.weight": {"axis": 0, "parts": [1, 1]}, "*.norm.*": "replicate"}'


# How each option is spelled as a flag, where it is more than `--name VALUE`.
_FLAGS: dict[str, dict[str, Any]] = {
    "world_size": {"type": int, "metavar": "N"},
    "dtype": {"choices": CAST_NAMES, "metavar": "D"},
    "quantize": {"choices": SCHEMES},
    "rules": {"metavar": "FILE", "help": f"split rules, as JSON: {RULES_EXAMPLE}"},
    "include": {"action": "append", "metavar": "GLOB"},
    "exclude": {"action": "append", "metavar": "GLOB"},
    "rename": {"action": "append", "nargs": 2, "metavar": ("REGEX", "NEW")},
    "buffer_size": {"metavar": "SIZE"},
    "verify": {"action": "store_false", "help": "ignore checksums"},
    "progress": {"action": "store_false", "help": "show no progress"},
}
WEIGHTS_OPTIONS = ("world_size", "dtype", "quantize", *names_in(SourceOptions))


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        (default, meaning), settings = OPTIONS[name], _FLAGS.get(name, {})
        action = settings.get("action")
        flag = f"--{'no-' if action == 'store_false' else ''}{name.replace('_', '-')}"
        if action == "append":
            meaning += "; may be repeated"
        elif default:
            meaning += f"; default: {default}"
        parser.add_argument(flag, dest=name, default=default, **{"help": meaning, **settings})


def read_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Those that `add_options` added, as the calls take them."""
    options = {name: value for name, value in vars(flags).items() if name in OPTIONS}
    if "rules" in options:
        options.update(rules=read_rules(flags.rules), rename=dict(flags.rename or ()))
    return options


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
            f"{RULES_EXAMPLE}"
        ) from None


def print_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells)]
    for row in cells:
        print(
            "  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, align, widths)).rstrip()
        )
