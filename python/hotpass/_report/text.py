"""The report on one screen."""

import textwrap
from collections.abc import Iterator, Sequence

from hotpass._report import wording
from hotpass._report.facts import Facts
from hotpass._report.wording import at, counted, duration, operator, percent, size
from hotpass._support.history import HEADINGS

_WIDTH = 100
_MOST_GRAPHS = 4
_MOST_MODELS = 2
_MOST_STACKS = 2
_MOST_NOTES = 4
_MOST_FLOAT8_LINES = 8
_UNITS = {"fusion": "kernel", "matmul": "GEMM"}


def render(facts: Facts, advice: Sequence[str]) -> str:
    if not (facts.graphs or facts.notes or facts.shardings or facts.overlap):
        return "Hotpass has compiled nothing for this yet. Call it first."
    sections = (
        _summary(facts),
        _graphs(facts),
        _executors(facts),
        _float8(facts),
        _notes(facts),
        _advice(advice),
    )
    return "\n\n".join(filter(None, ("\n".join(map(_cut, lines)) for lines in sections)))


def _cut(line: str) -> str:
    line = "".join(c if c.isprintable() else " " for c in line)
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."


def _summary(facts: Facts) -> Iterator[str]:
    phases = facts.compile_seconds
    parts = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases.items())
    graphs = counted(len(facts.graphs), "graph")
    yield f"Hotpass compiled {graphs} in {sum(phases.values()):.1f} s ({parts})"
    for sharding in facts.shardings[:_MOST_MODELS]:
        yield wording.sharded(sharding)
        yield f"Planned peak of a rank: {wording.rank_peak(sharding)}"
        yield wording.traffic(sharding)
    if facts.largest is not None and not facts.shardings:
        memory = facts.largest.memory
        roles = {role: held[memory.peak_action] for role, held in memory.timeline.items()}
        largest = sorted(roles.items(), key=lambda item: -item[1])[:3]
        parts = ", ".join(f"{role} {size(held)}" for role, held in largest if held)
        yield f"Planned peak: {size(memory.peak_bytes)} on {memory.device} ({parts})"
    slowest = max(facts.graphs, key=lambda g: g.compile_seconds["dynamo"], default=None)
    for layers in slowest.layers[:_MOST_STACKS] if slowest else ():
        yield wording.traced(layers)
    if facts.overlap is not None:
        yield wording.hidden(facts.overlap)


def _graphs(facts: Facts) -> Iterator[str]:
    if facts.graphs:
        yield f"{'Calls':>7} {'Time':>9} {'Peak':>10}  Graph"
    for graph in sorted(facts.graphs, key=lambda g: -g.seconds * g.calls)[:_MOST_GRAPHS]:
        trains = any(action.direction == "backward" for action in graph.actions)
        yield (
            f"{graph.calls:>7} {duration(graph.seconds):>9} {size(graph.memory.peak_bytes):>10}  "
            f"{graph.function}{at(graph.line)}{', with backward' * trains}"
        )
    if (rest := len(facts.graphs) - _MOST_GRAPHS) > 0:
        yield f"{'':>30}and {rest} more"


def _executors(facts: Facts) -> Iterator[str]:
    width = max(map(len, ["Executor", *facts.executors]))
    if facts.executors:
        yield f"{'Executor':<{width}}  Time  Took"
    for name, share in facts.executors.items():
        operators = list(dict.fromkeys(map(operator, share.operators)))
        yield (
            f"{name:<{width}} {percent(share.seconds, facts.seconds):>5}  "
            f"{counted(len(operators), 'operator')} in "
            f"{counted(share.actions, _UNITS.get(name, 'call'))}: {', '.join(operators)}"
        )


def _float8(facts: Facts) -> Iterator[str]:
    if facts.float8:
        yield f"In FP8: {counted(sum(entry.gemms for entry in facts.float8), 'GEMM')}"
    elif any(graph.float8 for graph in facts.graphs):
        yield "In FP8: no GEMM. No hidden layer is large enough to gain, at the first call's sizes."
    for entry in facts.float8[:_MOST_FLOAT8_LINES]:
        yield f"{entry.gemms:>7}{at(entry.line)}: {', '.join(entry.shapes)}"
    if (rest := len(facts.float8) - _MOST_FLOAT8_LINES) > 0:
        yield f"And {counted(rest, 'more line')}, which to_json lists."


def _notes(facts: Facts) -> Iterator[str]:
    # The first of each kind, before a second of any.
    firsts = {note.kind: note for note in reversed(facts.notes)}.values()
    shown = sorted(facts.notes, key=lambda note: note not in firsts)[:_MOST_NOTES]
    for note in filter(shown.__contains__, facts.notes):
        yield f"{HEADINGS[note.kind]}{at(note.line)}: {facts.source[note.line]}".rstrip()
        yield f"    {note.reason}"
    if (rest := len(facts.notes) - len(shown)) > 0:
        yield f"And {rest} more, which save_html and to_json list."


def _advice(advice: Sequence[str]) -> Iterator[str]:
    if advice:
        yield "What would help most"
    for number, sentence in enumerate(advice, 1):
        yield from textwrap.wrap(f"{number}. {sentence}", _WIDTH, subsequent_indent="   ")
