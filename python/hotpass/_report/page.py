"""The report as a page. This works out its tables and charts, and `page.html` lays them out."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2

from hotpass._report import wording
from hotpass._report.facts import Action, Facts, Graph, Sharding
from hotpass._report.overlap import Overlap
from hotpass._support.history import HEADINGS

_SENTENCES = ("sharded", "rank_peak", "traffic", "hidden", "traced")


def render(facts: Facts, advice: Sequence[str], bandwidth: Mapping[str, float | None]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    for name in ("size", "duration", "percent", "counted", "place", "at", "operator", *_SENTENCES):
        environment.filters[name] = getattr(wording, name)
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        facts=facts,
        advice=advice,
        bandwidth=bandwidth,
        graphs=sorted(facts.graphs, key=lambda graph: -graph.seconds * graph.calls),
        headings=HEADINGS,
        rows_of=_rows,
        areas_of=_areas,
        lanes_of=_lanes,
        layers_of=_layers,
        profiled_lanes_of=_profiled_lanes,
    )


@dataclass
class _Row:
    """The actions of a graph that run the same code, as in repeated layers."""

    actions: list[Action]
    reasons: list[tuple[str, str]]  # the neighbour's name, and why it is apart

    @property
    def seconds(self) -> float:
        return sum(action.seconds or 0 for action in self.actions)

    def rate(self, quantity: str) -> float:
        total = sum(getattr(action, quantity) for action in self.actions)
        return total / self.seconds if self.seconds else 0

    def all(self, field: str) -> list[str]:
        return list(dict.fromkeys(item for a in self.actions for item in getattr(a, field)))


def _rows(graph: Graph) -> list[_Row]:
    rows: dict[tuple[str, str], _Row] = collections.defaultdict(lambda: _Row([], []))
    for action in graph.actions:
        if action.kind == "check":
            continue
        row = rows[action.direction, action.name]
        row.actions.append(action)
        neighbour = "" if action.after is None else graph.actions[action.after].name
        if action.reason and (neighbour, action.reason) not in row.reasons:
            row.reasons.append((neighbour, action.reason))
    return sorted(rows.values(), key=lambda row: -row.seconds)


def _layers(sharding: Sharding) -> dict[str, list[int]]:
    """What a rank holds, as two roles. Offloading dips into the lower."""
    resident = [min(held, sharding.resident_bytes) for held in sharding.timeline]
    rest = [held - part for held, part in zip(sharding.timeline, resident, strict=True)]
    return {"resident": resident, "transient": rest}


def _areas(timeline: Mapping[str, list[int]], peak: int) -> list[tuple[str, str]]:
    """A polygon for each role, the topmost first. Actions count across; the peak is 100 high."""
    areas = []
    below = [0] * max(map(len, timeline.values()))
    for role, held in timeline.items():
        below = [a + b for a, b in zip(below, held, strict=True)]
        points, x = ["0,100"], 0
        for total, run in itertools.groupby(below):
            y, start, x = 100 - 100 * total / max(peak, 1), x, x + len(list(run))
            points.append(f"{start},{y:.2f} {x},{y:.2f}")
        areas.append((role, " ".join([*points, f"{x},100"])))
    return areas[::-1]


class _Bar(NamedTuple):
    style: str
    name: str
    start: float
    seconds: float


def _lanes(graph: Graph) -> dict[str, list[_Bar]]:
    """The step on a time axis, with each collective from its start until it has been waited for."""
    step: list[_Bar] = []
    flights: dict[int, _Bar] = {}
    now = 0.0
    for k, action in enumerate(graph.actions):
        if action.paused_seconds:
            step.append(_Bar("blocked", "paused", now, action.paused_seconds))
        now += action.paused_seconds
        style = "blocked" if action.kind in ("collective", "wait") else "compute"
        step.append(_Bar(style, action.name, now, action.seconds or 0))
        now += action.seconds or 0
        if action.kind == "collective":
            flights[k] = step[-1]._replace(style="flight")
        elif action.kind == "wait" and action.after in flights:
            flight = flights[action.after]
            flights[action.after] = flight._replace(seconds=now - flight.start)
    if not any(bar.style == "blocked" and bar.seconds for bar in step):
        return {}
    return {"Step": step, **({"In flight": list(flights.values())} if flights else {})}


def _profiled_lanes(overlap: Overlap) -> dict[str, list[_Bar]]:
    """Compute, and below it a lane for each kind of collective."""
    lanes = {"Compute": [_Bar("compute", "compute", a, b - a) for a, b in overlap.compute]}
    for name, start, end in overlap.collectives:
        lanes.setdefault(name.partition("(")[0], []).append(
            _Bar("flight", name, start, end - start)
        )
    return lanes
