"""Draws Hotpass's speedup on each job as an SVG chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
from tables import times

FASTER, SLOWER = "#d9480f", "#9aa0a6"


def draw(speedups: Mapping[str, float], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hotpass"})
    figure, axes = plt.subplots(figsize=(7, 0.26 * len(speedups) + 0.8), layout="constrained")
    colors = [FASTER if speedup >= 1 else SLOWER for speedup in speedups.values()]
    bars = axes.barh(list(speedups), list(speedups.values()), color=colors)
    axes.bar_label(bars, [times(speedup) for speedup in speedups.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.set_xlabel("Hotpass's speedup over the fastest other contestant")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
