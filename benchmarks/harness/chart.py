"""Draws the slowdowns of the tiny workloads."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_WORKLOADS = ("tiny-infer", "tiny-ddp")


def draw(results: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, workload in zip(figure.subplots(1, 2, sharey=True), _WORKLOADS, strict=True):
        rows = [row for row in reversed(results) if row["workload"] == workload]
        names = [row["observer"] for row in rows]
        bars = axes.barh(
            names,
            [100 * max(row["slowdown"] - 1, 0) for row in rows],
            color=["#1b6fb5" if name.startswith("flopsx") else "#9aa0a6" for name in names],
        )
        axes.bar_label(bars, [f"{row['slowdown']:.4g}×" for row in rows], padding=3, fontsize=9)
        axes.set_xscale("symlog", linthresh=10)
        axes.set(
            title=workload, xlabel="added time, % (linear to 10, then logarithmic)", xlim=(0, 9000)
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
