"""Finds the user's source line behind a graph node or an exception."""

import functools
import re
from collections.abc import Iterable

from torch.fx import GraphModule, Node

from hotpass._support.location import Line, is_internal

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_UNKNOWN = Line("<unknown>", 0)


def innermost(lines: Iterable[Line]) -> Line | None:
    """The last line of a call stack that is outside torch and Hotpass, or else its last line."""
    stack = list(lines)
    users = [line for line in stack if not is_internal(line.file)]
    return (users or stack)[-1] if stack else None


def line_of_node(node: Node) -> Line | None:
    trace = node.meta.get("stack_trace")
    return line_of_trace(trace) if trace else None


def line_of_graph(graph: GraphModule) -> Line:
    """The line of the first operation in a graph."""
    lines = (line_of_node(node) for node in graph.graph.nodes if node.op != "placeholder")
    return next(filter(None, lines), _UNKNOWN)


def line_of_error(error: BaseException) -> Line | None:
    """The line that Dynamo was tracing when it raised `error`."""
    # An internal error of Dynamo's has the stack only on the one that it wraps.
    stack = (
        getattr(error, "real_stack", None) or getattr(error.__context__, "real_stack", None) or ()
    )
    return innermost(Line(frame.filename, frame.lineno) for frame in stack)


@functools.lru_cache(maxsize=4096)
def line_of_trace(trace: str) -> Line | None:
    """The user's line in a formatted call stack."""
    return innermost(Line(file, int(number)) for file, number in _FRAME.findall(trace))
