"""The suite's figures as bars: a column for each case, with time above memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measure import MIB

OURS, THEIRS = "#1b7f5c", "#9aa3ad"


def draw(results: dict[str, Any], path: Path) -> None:
    cases = {title: case for title, case in results.items() if "small" not in title}
    names = [name for name in next(iter(cases.values())) if not name.startswith("bare")]
    names = [name for name in names if "verify" not in name]
    figure = Figure(figsize=(1.5 + 2.6 * len(cases), 5.4), layout="constrained")
    grid = figure.subplots(2, len(cases), sharey=True, squeeze=False)
    for (title, case), (above, below) in zip(cases.items(), grid.T):
        above.set_title(title.replace(", ", ",\n"), fontsize=10)
        shown = [name for name in names if name in case]
        colors = [OURS if name == "lazyload" else THEIRS for name in shown]
        for axes, key, unit, label, form in (
            (above, "seconds", 1, "seconds", "{:.2f}"),
            (below, "rss_bytes", MIB, "MiB of RSS beyond the weights", "{:,.0f}"),
        ):
            values = [max(case[name][key], 0) / unit for name in shown]
            axes.bar_label(axes.barh(shown, values, color=colors), fmt=form, padding=2, fontsize=9)
            axes.set(xlabel=label, xticks=[], xlim=(0, 1.25 * max(values)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lazyload"}):
        figure.savefig(path, metadata={"Date": None})
