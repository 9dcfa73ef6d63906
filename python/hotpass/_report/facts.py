"""What a report says, as plain data. The names of the fields are those of its JSON."""

import collections
import itertools
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotpass._report.overlap import Overlap
from hotpass._report.scratch import scratch_bytes
from hotpass._runtime.executable import Executable
from hotpass._support.history import HEADINGS, Cause, GraphRecord, History, Kind, ShardingRecord
from hotpass._support.location import is_internal
from hotpass._version import __version__

PHASES = ("dynamo", "autograd", "passes", "kernels")
ROLES = ("input", "output", "gradient", "saved", "temporary")
_COLLECTIVES = ("c10d.", "_c10d_functional", "_dtensor.")
_FLOAT8_GEMM = re.compile(r"(?:matmul |hotpass_\w*gemm_\w*)f8e\dm\d\w*(\[.*)")
_EXECUTORS = {"kernel": "fusion", "product": "matmul", "attention": "attention", "check": ""}


@dataclass(frozen=True)
class Action:
    direction: str
    kind: str
    executor: str
    name: str
    device: str
    operators: list[str]
    lines: list[str]
    after: int | None
    reason: str
    seconds: float | None
    paused_seconds: float
    bytes: int
    flops: int


@dataclass(frozen=True)
class Holding:
    """The buffers that one operator at one line has alive at the peak."""

    role: str
    operator: str
    line: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Memory:
    device: str
    peak_bytes: int
    peak_action: int
    timeline: dict[str, list[int]]  # by role
    at_peak: list[Holding]


@dataclass(frozen=True)
class Layers:
    """The layers of one class that a graph calls, outside the layers that were not traced."""

    name: str
    calls: int
    traced: int
    reasons: dict[str, int]  # why some were traced, beyond the first two of a kind


@dataclass(frozen=True)
class Graph:
    function: str
    line: str
    calls: int
    from_cache: bool
    sharded: bool  # then `memory` has no inputs and no gradients
    budgeted: bool
    autocast: bool
    float8: bool  # whether it was asked for
    layers: list[Layers]
    compile_seconds: dict[str, float]
    actions: list[Action]
    memory: Memory
    code: dict[str, str]

    @property
    def seconds(self) -> float:
        return sum(action.seconds or 0 for action in self.actions)


@dataclass(frozen=True)
class Note:
    kind: Kind
    line: str
    reason: str
    cause: Cause
    count: int  # how often it has happened


@dataclass(frozen=True)
class Share:
    """What one executor took."""

    operators: list[str]
    actions: int
    seconds: float  # of all calls, estimated from the timed ones


@dataclass(frozen=True)
class Float8:
    """The GEMMs of one line that run in FP8."""

    line: str
    gemms: int  # forward and backward
    shapes: list[str]  # of those in forward


@dataclass(frozen=True)
class Sharding:
    """The schedule of a model from `hotpass.shard`, on one rank."""

    model: str
    stage: int
    ranks: int
    budget_bytes: int | None
    peak_bytes: int
    resident_bytes: int
    timeline: list[int]
    buckets: int
    forward: list[tuple[str, int]]
    backward: list[tuple[str, int]]

    def count(self, kind: str) -> int:
        return sum(entry[0] == kind for entry in (*self.forward, *self.backward))


@dataclass(frozen=True)
class Facts:
    hotpass: str
    torch: str
    compile_seconds: dict[str, float]
    executors: dict[str, Share]
    float8: list[Float8]
    notes: list[Note]
    graphs: list[Graph]
    shardings: list[Sharding]
    overlap: Overlap | None
    remedies: list[str]  # for models that another library has sharded
    source: dict[str, str]  # the text of each line that is named

    def actions(self) -> Iterator[Action]:
        return (action for graph in self.graphs for action in graph.actions)

    @property
    def seconds(self) -> float:
        return sum(share.seconds for share in self.executors.values())

    @property
    def largest(self) -> Graph | None:
        return max(self.graphs, key=lambda graph: graph.memory.peak_bytes, default=None)


def gather(histories: Sequence[History], overlap: Overlap | None) -> Facts:
    records = dict.fromkeys(record for history in histories for record in list(history.graphs))
    graphs = [_graph(record, record.executable) for record in records if record.executable]
    made = sum((history.notes for history in histories), collections.Counter())
    made |= collections.Counter(note for record in records for note in record.notes)
    notes = [
        Note(n.kind, _users(str(n.line)), n.reason, n.cause, made[n])
        for kind in HEADINGS
        for n in made
        if n.kind == kind
    ]
    lines = {line for graph in graphs for action in graph.actions for line in action.lines}
    lines.update(note.line for note in notes)
    return Facts(
        hotpass=__version__,
        torch=str(torch.__version__),
        compile_seconds={p: sum(graph.compile_seconds[p] for graph in graphs) for p in PHASES},
        executors=_shares(graphs),
        float8=_float8(graphs),
        notes=notes,
        graphs=graphs,
        shardings=[
            _sharding(record) for history in histories for record in list(history.shardings)
        ],
        overlap=overlap,
        remedies=list(dict.fromkeys(history.remedy for history in histories if history.remedy)),
        source={line: _source(line) for line in sorted(lines)},
    )


def _graph(record: GraphRecord, executable: Executable) -> Graph:
    plan = executable.describe()
    left_out = ("input", "gradient") if record.is_sharded else ()  # they are never there whole
    lifetimes = [life for life in plan["lifetimes"] if life["role"] not in left_out]
    lifetimes += _scratch(plan["actions"])
    seconds = {**record.seconds, **executable.seconds}
    return Graph(
        function=record.function,
        line=_users(str(record.line)),
        calls=record.calls,
        from_cache=record.is_from_cache,
        sharded=record.is_sharded,
        budgeted=record.has_budget,
        autocast=record.has_autocast,
        float8=executable.float8,
        layers=_layers(record),
        compile_seconds={phase: seconds.get(phase, 0.0) for phase in PHASES},
        actions=[_action(action) for action in plan["actions"]],
        memory=_memory(lifetimes, len(plan["actions"])),
        code=plan["code"],
    )


def _layers(record: GraphRecord) -> list[Layers]:
    found = []
    for name in dict.fromkeys(tally.name for tally in record.layers):
        tallies = [tally for tally in record.layers if tally.name == name and tally.calls > 1]
        reasons = sum((tally.reasons for tally in tallies), collections.Counter[str]())
        calls, traced = sum(t.calls for t in tallies), sum(t.traced for t in tallies)
        found += [Layers(name, calls, traced, dict(reasons.most_common()))] * bool(tallies)
    return sorted(found, key=lambda layers: -layers.calls)


def _scratch(actions: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A lifetime for what each reference implementation holds while it runs."""
    for index, action in enumerate(actions):
        if size := scratch_bytes(action.get("callee")):
            origin = action["name"], "".join(line for _, line in action["origins"][:1])
            during = {"begin": index, "end": index + 1, "device": action["device"]}
            yield {"role": "temporary", "origin": origin, "bytes": size, **during}


def _sharding(record: ShardingRecord) -> Sharding:
    schedule = record.schedule
    assert schedule is not None
    return Sharding(
        model=record.model,
        stage=record.stage,
        ranks=record.ranks,
        budget_bytes=record.budget,
        peak_bytes=schedule.peak_bytes,
        resident_bytes=schedule.resident_bytes,
        timeline=schedule.bytes,
        buckets=len(schedule.buckets),
        forward=schedule.forward,
        backward=schedule.backward,
    )


def _action(raw: dict[str, Any]) -> Action:
    kind, name = raw["kind"], raw["name"]
    operators = list(dict.fromkeys(op for op, _ in raw["origins"] if op))
    executor = _EXECUTORS.get(kind, "aten")
    if raw.get("executor"):
        executor = raw["executor"]
    elif name.startswith("runtime."):  # the program's own bookkeeping
        executor = ""
    elif name.startswith(_COLLECTIVES):
        kind = "wait" if "wait_tensor" in name else "collective"
    elif "callee" in raw:
        operators = [name]
    elif kind == "call" and "attention" in name and name not in operators:  # a pass chose it
        executor = "attention"
    elif kind == "call":
        operators = [name]  # a pass may add a call of its own, as for dropout's seed
    lines = list(dict.fromkeys(line for _, line in raw["origins"] if _users(line)))
    kept = ("direction", "device", "after", "seconds", "paused_seconds", "bytes", "flops")
    reason = raw["reason"] if executor in ("fusion", "aten") and kind in ("kernel", "call") else ""
    return Action(
        kind=kind,
        executor=executor,
        name=name,
        operators=operators,
        lines=lines,
        reason=reason,
        **{key: raw[key] for key in kept},
    )


def _memory(lifetimes: list[dict[str, Any]], length: int) -> Memory:
    """Of the device that the graph allocates most on."""
    on_device: collections.Counter[str] = collections.Counter()
    for life in lifetimes:
        on_device[life["device"]] += life["bytes"]
    device = max(on_device, key=lambda name: on_device[name], default="cpu")
    lifetimes = [life for life in lifetimes if life["device"] == device]

    changes = {role: [0] * (length + 2) for role in ROLES}
    for life in lifetimes:
        changes[life["role"]][life["begin"]] += life["bytes"]
        changes[life["role"]][life["end"]] -= life["bytes"]
    timeline = {role: list(itertools.accumulate(deltas[:-1])) for role, deltas in changes.items()}
    totals = list(map(sum, zip(*timeline.values(), strict=True)))
    peak = totals.index(max(totals))

    alive = collections.defaultdict(list)
    for life in lifetimes:
        if life["begin"] <= peak < life["end"]:
            op, line = ("", "") if life["role"] == "input" else life["origin"]
            alive[life["role"], op, _users(line)].append(life["bytes"])
    holdings = [Holding(r, op, line, len(b), sum(b)) for (r, op, line), b in alive.items()]
    return Memory(device, totals[peak], peak, timeline, sorted(holdings, key=lambda h: -h.bytes))


def _shares(graphs: Sequence[Graph]) -> dict[str, Share]:
    taken = collections.defaultdict(list)
    for graph in graphs:
        for action in graph.actions:
            if action.executor:
                taken[action.executor].append((action, graph.calls))
    shares = {
        executor: Share(
            operators=sorted({op for action, _ in actions for op in action.operators}),
            actions=len(actions),
            seconds=sum((action.seconds or 0) * calls for action, calls in actions),
        )
        for executor, actions in taken.items()
    }
    return dict(sorted(shares.items(), key=lambda item: -item[1].seconds))


def _float8(graphs: Sequence[Graph]) -> list[Float8]:
    by_line = collections.defaultdict(list)
    for action in (action for graph in graphs for action in graph.actions):
        if found := _FLOAT8_GEMM.fullmatch(action.name):
            by_line["".join(action.lines[:1])].append((action.direction, found[1]))
    return [
        Float8(line, len(gemms), list(dict.fromkeys(s for way, s in gemms if way == "forward")))
        for line, gemms in by_line.items()
    ]


def _users(line: str) -> str:
    return "" if is_internal(line) else line


def _source(line: str) -> str:
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdecimal() else ""
