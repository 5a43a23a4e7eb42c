"""Format 1: what a converted file says about itself. docs/convert.md describes it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Mapping

from lazyload.core.limits import MAX_RANKS
from lazyload.errors import CheckpointError, damaged
from lazyload.rules import Rule, rule_from_json, rule_to_json

VERSION = 1
METADATA_KEY = "lazyload"
ZIP_RECORD = "lazyload.json"
SAVED = "saved"  # the family of what `save` writes
_COUNTS = ("rank", "world_size", "part", "parts")


@dataclass(frozen=True)
class Stamp:
    conversion: str  # the same in all files made from one source with one set of options
    family: str
    rank: int
    world_size: int
    part: int
    parts: int
    quantize: str | None
    crcs: Mapping[str, int]  # every tensor of the file, in the source's order
    rules: Mapping[str, Rule]
    linear: frozenset[str]
    ties: Mapping[str, str]
    source_copy: str = ""  # which copy of a source without checksums was read

    @property
    def of_conversion(self) -> Stamp | None:
        """A saved file has no ranks or rules of its own: its name and folder tell, as for any."""
        return None if self.family == SAVED else self


def encode_stamp(stamp: Stamp) -> str:
    """Its length does not depend on the checksums, so its space is known before they are."""
    tensors: dict[str, dict[str, Any]] = {}
    for name, crc in stamp.crcs.items():
        entry = tensors[name] = {"crc32": f"{crc:08x}"}
        if name in stamp.rules:
            entry["rule"] = rule_to_json(stamp.rules[name])
        if name in stamp.linear:
            entry["linear"] = True
        if name in stamp.ties:
            entry["tied_to"] = stamp.ties[name]
    head = {key: getattr(stamp, key) for key in ("conversion", "family", *_COUNTS, "quantize")}
    if stamp.source_copy:
        head["witness"] = stamp.source_copy
    return json.dumps({"version": VERSION, **head, "tensors": tensors}, separators=(",", ":"))


def parse_stamp(name: str, text: str | bytes) -> Stamp:
    try:
        value = json.loads(text)
        if value["version"] > VERSION:
            raise CheckpointError(
                f"{name} is in format {value['version']}, from a newer lazyload. Upgrade lazyload."
            )
        rank, world_size, part, parts = counts = [value[key] for key in _COUNTS]
        if any(type(count) is not int for count in counts) or not (
            0 <= rank < world_size <= MAX_RANKS and 0 <= part < parts
        ):
            raise ValueError("a rank or part is out of range")
        entries = value["tensors"].items()
        return Stamp(
            str(value["conversion"]),
            str(value["family"]),
            rank,
            world_size,
            part,
            parts,
            value["quantize"],
            {key: int(entry["crc32"], 16) for key, entry in entries},
            {key: rule_from_json(entry["rule"]) for key, entry in entries if "rule" in entry},
            frozenset(key for key, entry in entries if entry.get("linear")),
            {key: str(entry["tied_to"]) for key, entry in entries if "tied_to" in entry},
            str(value.get("witness", "")),
        )
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(name, f"its lazyload metadata is invalid ({error!r:.200})") from None
