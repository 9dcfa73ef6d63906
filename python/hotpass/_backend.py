"""The entry point behind `torch.compile(backend="hotpass")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from hotpass import _startup
from hotpass._capture import tracer
from hotpass._executors import parse_executors
from hotpass._options import Mode, check_options

_startup.start()  # Dynamo traces before it calls a backend


@tracer.extend_for
def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: Mode | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """Compiles one graph that Dynamo has captured."""
    if not _startup.start():
        return graph.forward
    from hotpass._capture.graphs import compile_graph

    executors = None
    if isinstance(options, Mapping):
        options = dict(options)
        executors = options.pop("executors", None)
    check_options(mode, options)
    return compile_graph(graph, inputs, executors=parse_executors(executors))
