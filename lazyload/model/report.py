"""What a load into a model tells its caller."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from lazyload.core.text import MAX_LISTED, counted, log, name_tensors
from lazyload.errors import CheckpointError

WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
SAMPLES, MAX_CANDIDATES = 8, 32


class LoadReport(NamedTuple):
    """The names that only the model has, and those that only the checkpoint has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def mismatch(
    source: str,
    report: LoadReport,
    faults: Sequence[str],
    has_common_names: bool,
    is_unchanged: bool = True,
) -> CheckpointError:
    missing, unexpected = report
    lines = [f"{source} does not match the model{', which is unchanged' if is_unchanged else ''}."]
    if missing:
        lines.append(f"Missing from the checkpoint: {name_tensors(missing)}")
    if unexpected:
        lines.append(f"Unexpected in the checkpoint: {name_tensors(unexpected)}")
    if faults:
        lines += ["Mismatched:", *list_faults(faults)]
        lines.append("Check that world_size and quantize are those that the model was built for.")
    elif _find_rename(report) or not has_common_names:
        lines.append(rename_advice(report))
    else:
        lines.append("Pass strict=False to load the tensors that both have.")
    return CheckpointError("\n".join(lines))


def refusal(source: str, faults: Sequence[str]) -> CheckpointError:
    head = f"{source} can't be loaded into the model as it is, so the model is unchanged."
    return CheckpointError("\n".join([head, *list_faults(faults)]))


def list_faults(faults: Sequence[str]) -> list[str]:
    lines = [f"  {fault}" for fault in faults[:MAX_LISTED]]
    if len(faults) > MAX_LISTED:
        lines.append(f"  and {len(faults) - MAX_LISTED:,} more")
    return lines


def rename_advice(report: LoadReport) -> str:
    found = _find_rename(report)
    if not found:
        return "Check that this is the model's checkpoint, or match the names with key or rename."
    rename, count = found
    rest = "" if count == max(map(len, report)) else " Then strict=False passes over the rest."
    return f"Pass rename={rename!r}, with which {counted(count, 'more name')} would match.{rest}"


def _find_rename(report: LoadReport) -> tuple[dict[str, str], int] | None:
    """The change of a prefix, or the removal of a wrapper's name, that matches the most names."""
    missing, unexpected = set(report.missing_keys), report.unexpected_keys
    candidates: set[tuple[str, str]] = set()
    for old in unexpected[:: len(unexpected) // SAMPLES + 1]:
        for new in report.missing_keys:
            if new.endswith(f".{old}"):
                candidates.add(("^", new[: -len(old)]))
            elif old.endswith(f".{new}"):
                candidates.add((f"^{re.escape(old[: -len(new)])}", ""))
        tail = f".{old.partition('.')[2]}"
        alike = [new for new in report.missing_keys if new.endswith(tail) and "." in tail[1:]]
        candidates.update(
            (f"^{re.escape(old[: 1 - len(tail)])}", new[: 1 - len(tail)]) for new in alike[:1]
        )
    shortest = sorted(candidates, key=lambda pair: (len(pair[0] + pair[1]), pair))
    counts = {
        (pattern, new): len(
            {re.sub(pattern, new.replace("\\", "\\\\"), name) for name in unexpected} & missing
        )
        for pattern, new in [*shortest[:MAX_CANDIDATES], *((re.escape(w), "") for w in WRAPPERS)]
    }
    best = max(counts, key=counts.__getitem__)
    is_most = 2 * counts[best] > min(len(missing), len(unexpected))
    return (dict([best]), counts[best]) if is_most else None


def log_leftovers(
    report: LoadReport,
    *,
    unrestored: Sequence[str],
    untied: Sequence[str],
    on_meta: Sequence[str],
    stale: Sequence[str],
    unset: Sequence[str],
) -> None:
    leftovers = {
        "Not in the checkpoint, and left as they were": report.missing_keys,
        "Not in the model, and not loaded": report.unexpected_keys,
        "Extra state that is not saved, or is no plain data, is left as it was": unrestored,
        "Still on the meta device, so give them values before the model runs": on_meta,
        "Tied in the model, but they differ in the checkpoint, so they are now untied": untied,
        "Views of the memory that a loaded tensor had before, so make them again": stale,
        "These buffers are in no file, so after to_empty() they are uninitialised. If the model "
        "came from there, give them values before it runs": unset,
    }
    for what, names in leftovers.items():
        if names:
            log.warning("%s: %s", what, name_tensors(names))
