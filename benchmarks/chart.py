"""Draws the step times in the JSON lines of race.py as an SVG chart. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {"eager": ("eager", "#9aa0a6"), "hotpass": ("Hotpass", "#d9480f")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    rows = map(json.loads, arguments.results.read_text().splitlines())
    times = {(r["workload"], r["contestant"]): r["step_ms"] for r in rows if "error" not in r}
    workloads = [name for name, who in times if who == "hotpass" and (name, "eager") in times]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hotpass"})
    figure, axes = plt.subplots(figsize=(7, 0.55 * len(workloads) + 0.8), layout="constrained")
    for offset, (who, (label, color)) in zip((-0.2, 0.2), BARS.items(), strict=True):
        places = [k + offset for k in range(len(workloads))]
        lengths = [times[name, who] for name in workloads]
        axes.bar_label(axes.barh(places, lengths, 0.4, label=label, color=color), fmt=" %.1f")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds for a training step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
