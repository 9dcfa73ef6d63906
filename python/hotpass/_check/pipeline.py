"""Lowers a graph so that its first steps are compared with eager."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from hotpass._check.experiment import Checked
from hotpass._lowering import aot
from hotpass._lowering.claims import Order
from hotpass._lowering.core import Traced, compile_main, shape_env
from hotpass._lowering.importer import Module
from hotpass._lowering.pipeline import make_compiled_graph
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.overlaps import guard_overlaps
from hotpass._support.history import GraphRecord


def compile_checked(
    graph: GraphModule, inputs: Sequence[Any], order: Order, record: GraphRecord
) -> Callable[..., Any]:
    """The check runs the whole ATen graph in eager, with no layer functions and no cache."""
    shapes = shape_env()

    def compiled(traced: Traced) -> Compiled:
        checked = Checked(lambda part: compile_main(Module(shapes, order), part), traced)
        record.executable = checked.executable
        return checked

    lowered = aot.lower(graph, inputs, compiled)
    layout = lowered.layout
    run = (
        lowered.wrapped
        if layout is None
        else make_compiled_graph(lowered.compiled, layout, graph, record).run
    )
    return guard_overlaps(run, graph, inputs, lowered.written, is_merged=lowered.is_merged)
