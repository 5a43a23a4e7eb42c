"""Time and memory for GLM-130B's largest tensor, in each form that a file may hold it in."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import glm, report
from benchmarks.measure import in_fresh_process


def rezip(path: Path, compression: int, order: bytes) -> None:
    plain = path.rename(path.with_suffix(".plain"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(
        path, "w", compression, compresslevel=1
    ) as new:
        for name in old.namelist():
            new.writestr(name, order if name.endswith("/byteorder") else old.read(name))
    plain.unlink()


def write_forms(folder: Path) -> list[Path]:
    (table,) = glm.random_shard({"w": (glm.VOCABULARY // glm.DEGREE, glm.HIDDEN)}).values()
    forms = {"plain": table, "transposed": table.t(), "every other column": table[:, ::2]}
    forms.update(dict.fromkeys(("deflated", "big-endian", "legacy"), table))
    for name, tensor in forms.items():
        payload = {"module": {"w": tensor}}
        torch.save(payload, folder / f"{name}.pt", _use_new_zipfile_serialization=name != "legacy")
    rezip(folder / "deflated.pt", zipfile.ZIP_DEFLATED, b"little")
    rezip(folder / "big-endian.pt", zipfile.ZIP_STORED, b"big")
    return [folder / f"{name}.pt" for name in forms]


def main() -> None:
    options, results = report.make_comparing_parser(__doc__, repeats=1).parse_args(), {}
    entrants = report.entrants(options, ["lazyload"], ["torch.load"])
    with report.scratch(options) as folder:
        for path in write_forms(folder):
            trials: dict[str, list[Any]] = {entrant.label: [] for entrant in entrants}
            for entrant in report.alternating(entrants, options.repeats):
                arguments = entrant.way, path, "cpu", "new", "warm"
                trial = in_fresh_process("benchmarks.trial", *arguments, checkout=entrant.checkout)
                trials[entrant.label].append(trial)
            if len({trial["digest"] for runs in trials.values() for trial in runs}) > 1:
                raise SystemExit(f"The loaders disagree on {path.name}.")
            results[path.stem] = {label: report.summarize(runs) for label, runs in trials.items()}
            title = f"One tensor of 441 MiB, warm: {path.stem}"
            report.print_ways(title, results[path.stem], "MiB beyond the result")
    report.finish(options, results)


if __name__ == "__main__":
    main()
