"""Draws the step times in the JSON lines of race.py as an SVG chart. It needs matplotlib."""

import argparse
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {
    "eager": ("eager", "#9aa0a6"),
    "inductor": ("Inductor's best mode", "#4c6ef5"),
    "hotpass": ("Hotpass", "#d9480f"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    rows = map(json.loads, arguments.results.read_text().splitlines())
    times: dict[tuple[str, str], float] = {}
    for row in rows:
        if "error" not in row:
            key = row["workload"], row["contestant"].partition("-")[0]
            times[key] = min(row["step_ms"], times.get(key, math.inf))
    workloads = [name for name, who in times if who == "hotpass" and (name, "eager") in times]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hotpass"})
    figure, axes = plt.subplots(figsize=(7, 0.7 * len(workloads) + 0.8), layout="constrained")
    for offset, (who, (label, color)) in zip((-0.28, 0, 0.28), BARS.items(), strict=True):
        names = [name for name in workloads if (name, who) in times]
        places = [workloads.index(name) + offset for name in names]
        lengths = [times[name, who] for name in names]
        axes.bar_label(axes.barh(places, lengths, 0.28, label=label, color=color), fmt=" %.1f")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds for a training step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
