"""What a load into a model tells its caller."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from lazyload.core.text import MAX_LISTED, log, name_tensors
from lazyload.errors import CheckpointError

# Models compute these tables themselves, and checkpoints carry them in any form or not at all.
ROTARY_TABLES = ("rotary_emb.inv_freq", "rope.freqs")
# Files from before BatchNorm had this counter lack it, and torch accepts them.
MAY_BE_MISSING = (*ROTARY_TABLES, "num_batches_tracked")


class LoadReport(NamedTuple):
    """The names that only the model has, and those that only the checkpoint has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def tolerate(report: LoadReport) -> LoadReport:
    return LoadReport(
        [name for name in report.missing_keys if not name.endswith(MAY_BE_MISSING)],
        [name for name in report.unexpected_keys if not name.endswith(ROTARY_TABLES)],
    )


def mismatch(
    source: str, report: LoadReport, faults: Sequence[str], advice: str, is_unchanged: bool = True
) -> CheckpointError:
    missing, unexpected = report
    lines = [f"{source} does not match the model{', which is unchanged' if is_unchanged else ''}."]
    if missing:
        lines.append(f"Missing from the checkpoint: {name_tensors(missing)}")
    if unexpected:
        lines.append(f"Unexpected in the checkpoint: {name_tensors(unexpected)}")
    if faults:
        lines += ["Mismatched:", *list_faults(faults)]
    return CheckpointError("\n".join([*lines, advice]))


def refusal(source: str, faults: Sequence[str]) -> CheckpointError:
    head = f"{source} can't be loaded into the model as it is, so the model is unchanged."
    return CheckpointError("\n".join([head, *list_faults(faults)]))


def list_faults(faults: Sequence[str]) -> list[str]:
    lines = [f"  {fault}" for fault in faults[:MAX_LISTED]]
    if len(faults) > MAX_LISTED:
        lines.append(f"  and {len(faults) - MAX_LISTED:,} more")
    return lines


def log_leftovers(
    report: LoadReport,
    *,
    unrestored: Sequence[str],
    untied: Sequence[str],
    on_meta: Sequence[str],
    stale: Sequence[str],
    unset: Sequence[str],
    initialized: Sequence[str],
    head: Sequence[str],
    derived: Sequence[str],
    replaced: Sequence[str],
) -> None:
    made = set(initialized)
    leftovers = {
        "Not in the checkpoint, and left as they were": [
            name for name in report.missing_keys if name not in made
        ],
        "Not in the checkpoint, and initialised as the model does, so train them": [
            name for name in report.missing_keys if name in made
        ],
        "The model is a base model, so this head is not loaded": head,
        "peft computed these from the base's earlier weights. Load an adapter over them, or load "
        "the base before the adapter is added": derived,
        "peft's copies had values of their own, and now have the base's. If those were an "
        "adapter's, load it again": replaced,
        "Not in the model, and not loaded": report.unexpected_keys,
        "Extra state that is not saved, or is no plain data, is left as it was": unrestored,
        "Still on the meta device, so give them values before the model runs": on_meta,
        "Tied in the model, but they differ in the checkpoint, so they are now untied": untied,
        "Views of the memory that a loaded tensor had before, so make them again": stale,
        "These are not in the checkpoint, so after to_empty() they are uninitialised. If the model "
        "came from there, give them values before it runs": unset,
    }
    for what, names in leftovers.items():
        if names:
            log.warning("%s: %s", what, name_tensors(names))
