"""Runs a graph with operations: finds the plan that fits the present call, or links another."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch._dynamo.convert_frame import compile_lock
from torch.fx import GraphModule

from hotpass._lowering.guards import guard_on
from hotpass._lowering.pipeline import Compiler
from hotpass._runtime.executable import Executable
from hotpass._step import sections
from hotpass._step.hooks import Watchers
from hotpass._step.host import Untraceable
from hotpass._step.linking import link
from hotpass._step.objects import HeldOptimizer, Reading
from hotpass._step.operations import Operation
from hotpass._step.plans import Frame, Plan
from hotpass._support import history
from hotpass._support.collector import no_collection
from hotpass._support.errors import fall_back, is_strict, summarize
from hotpass._support.lines import line_of_graph
from hotpass._support.progress import progress

_MOST_LINKS = 16
_LINKS_WITH_MERGING = 4  # after these, equal step counts are no longer taken to stay equal

# Their steps have kept changing, so Dynamo traces them as they are written.
restless: weakref.WeakSet[Any] = weakref.WeakSet()


def lower(
    graph: GraphModule,
    inputs: Sequence[Any],
    compiler: Compiler,
    record: history.GraphRecord,
    seen: Collection[Any],
) -> Callable[..., Any]:
    """Raises `Untraceable` if the graph cannot be one program."""
    step = _Step(graph, sections.cut(graph, inputs, compiler), compiler, record, seen)
    try:
        step.add_plan(Reading(inputs, step.objects), len(inputs))
    except Exception as error:
        if is_strict():
            raise
        raise Untraceable(f"compiling it whole raised {summarize(error)}") from error
    guard_on("the step still fits in one program", lambda: step.is_alive)
    return step.run


class _Step:
    def __init__(
        self,
        graph: GraphModule,
        parts: sections.Sections,
        compiler: Compiler,
        record: history.GraphRecord,
        seen: Collection[Any],
    ) -> None:
        targets = [node.target for node in graph.graph.nodes if isinstance(node.target, Operation)]
        self.objects = list(dict.fromkeys(held for target in targets for held in target.objects))
        self.is_alive = True
        self._graph, self._sections, self._compiler = graph, parts, compiler
        self._record, self._seen = record, seen
        self._plans: list[Plan] = []
        self._executables: dict[str, Executable] = {}
        self._watchers = Watchers()
        record.is_from_cache = parts.is_from_cache and bool(parts.functions)
        graph.recompile()

    def add_plan(self, reading: Reading, count: int) -> Plan:
        merges = len(self._plans) < _LINKS_WITH_MERGING
        plan = link(self._sections, reading, count, self._seen, merges)
        if watcher := self._find_watcher(plan, reading):
            raise Untraceable(watcher)
        if plan.text not in self._executables:
            self._executables[plan.text] = self._compiler.build(
                plan.text, self._sections.functions.objects
            )
        plan.executable, plan.text = self._executables[plan.text], ""
        self._record.executable = plan.executable
        self._plans.insert(0, plan)
        return plan

    def run(self, *args: Any) -> Any:
        reading = Reading(args, self.objects)
        try:
            plan, frame = self._choose(reading, len(args))
        except Untraceable as obstacle:
            # Dynamo's guard now fails, and the next trace will see the obstacle.
            self.is_alive = False
            history.note("fallback", line_of_graph(self._graph), f"one step, since {obstacle}")
            return self._graph(*args)
        return self._sections.epilogue(*plan.run(frame))

    def _choose(self, reading: Reading, count: int) -> tuple[Plan, Frame]:
        for plan in self._plans:
            if (frame := plan.conditions.bind(reading)) is not None:
                if watcher := self._find_watcher(plan, reading):
                    raise Untraceable(watcher)
                return plan, frame
        if len(self._plans) >= _MOST_LINKS:
            restless.update(held.get() for held in self.objects if isinstance(held, HeldOptimizer))
            raise Untraceable("it has changed too often")
        try:
            with compile_lock, no_collection(), progress():
                plan = self.add_plan(reading, count)
        except Exception as error:
            fall_back(line_of_graph(self._graph), error)
            raise Untraceable("it could not be compiled") from error
        if (frame := plan.conditions.bind(reading)) is None:
            raise Untraceable("one of its settings is not equal to itself")
        return plan, frame

    def _find_watcher(self, plan: Plan, reading: Reading) -> str | None:
        tensors = plan.differentiated(reading.leaves)
        return self._watchers.find(tensors) if tensors else None
