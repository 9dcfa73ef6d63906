#!/usr/bin/env python3
"""Writes the figures of docs/performance.md and README.md from benchmarks/record.json.

    publish.py                   after an edit of the record
    publish.py run.json ...      first adds runs that `race.py --record` has written

A run's rows replace those for the same job and contestant on the same kind of device, except that
another compiler's failure does not replace its result. The chart needs matplotlib.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from race import GROUPS
from record import ROOT, Run, current_commit, write_json
from tables import is_hotpass, regions, standings

RECORD = ROOT / "benchmarks/record.json"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
CHART = ROOT / "docs/performance.svg"

_REGION = re.compile(r"(<!-- from the record: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_NOT_KEPT = ("slowest", "explain", "torch", "device")  # bulky, or the same for the whole run


def load(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def fill(page: str, record: dict[str, Any]) -> str:
    """The page with each marked region rewritten."""
    texts = regions(record)
    return _REGION.sub(lambda found: f"{found[1]}{texts[found[2]]}\n{found[3]}", page)


def add_run(races: list[Run], run: Run) -> list[Run]:
    """The races with `run` in place of the rows that it renews. A race with no rows is dropped."""

    def key(race: Run, row: dict[str, Any]) -> tuple[bool, str, str]:
        return bool(race["gpu"]), row["workload"], row["contestant"]

    finished = {key(race, row) for race in races for row in race["rows"] if "error" not in row}
    renewed = {
        key(run, row): _trimmed(row)
        for row in run["rows"]
        if is_hotpass(row) or "error" not in row or key(run, row) not in finished
    }
    kept = [
        race | {"rows": [row for row in race["rows"] if key(race, row) not in renewed]}
        for race in races
    ]
    command = re.sub(r" --(?:record|json|caches)[ =]\S+", "", run["command"])
    added = run | {"command": command, "rows": list(renewed.values())}
    return [race for race in (*kept, added) if race["rows"]]


def _trimmed(row: dict[str, Any]) -> dict[str, Any]:
    kept = {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()}
    if "error" in row:
        kept["error"] = row["error"].partition(";")[0]  # the rest is a log
    return {name: value for name, value in kept.items() if name not in _NOT_KEPT}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--commit", help="what the runs measured (default: their own, else HEAD)")
    args = parser.parse_args()
    record = load(RECORD)
    for run in map(load, args.runs):
        if unknown := {row["workload"] for row in run["rows"]} - set(GROUPS["all"]):
            parser.error(f"{min(unknown)} is not one of the race's jobs")
        if not any("step_ms" in row for row in run["rows"]):
            parser.error("a run in which nothing finished does not say what device it had")
        run["commit"] = args.commit or run["commit"] or current_commit()
        record["races"] = add_run(record["races"], run)
    write_json(RECORD, record)
    for page in PAGES:
        page.write_text(fill(page.read_text(encoding="utf-8"), record), encoding="utf-8")

    on_gpu = [race for race in record["races"] if race["gpu"]]
    commits = {race["commit"] for race in on_gpu if any(map(is_hotpass, race["rows"]))}
    if len(commits) > 1:
        print(f"Hotpass's GPU rows come from {', '.join(sorted(commits))}", file=sys.stderr)

    from chart import draw  # Nothing else needs matplotlib.

    draw({s.job: s.speedup for s in standings(record, on_gpu=True) if s.speedup}, CHART)


if __name__ == "__main__":
    main()
