"""Gives the logs that come before a failing operator, which a graph would print only at its end.

The tracer leaves a `log_point` in the graph for each deferred call. If the compiled graph raises,
and `failures.py` cannot run its frame again, the captured graph runs eagerly up to its last such
point, and logs on the way.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from hotpass._compat.modes import Modes
from hotpass._compat.nodes import version
from hotpass._support.ranks import has_process_group

EMIT = "hotpass_emit"  # in a point's `meta`: the call, as a function of the point's arguments
UNREPEATABLE = "hotpass_unrepeatable"  # in the `meta` of a node that changes more than tensors


def log_point(*values: Any) -> None:
    """Does nothing. It marks a place, and the values that are logged there."""


def take_points(graph: GraphModule) -> Callable[..., None] | None:
    """Removes the points from `graph`. Gives a function of its inputs that logs, if it had any."""
    points = graph.graph.find_nodes(op="call_function", target=log_point)
    if not points:
        return None
    prefix, copies = Graph(), dict[Node, Node]()
    # An optimizer's step must not be made for the sake of a log.
    last = min([points[-1], *(n.prev for n in graph.graph.nodes if UNREPEATABLE in n.meta)])
    for node in graph.graph.nodes:
        if node.op == "placeholder" or node <= last:
            copies[node] = prefix.node_copy(node, copies.__getitem__)
            copies[node].meta = {EMIT: node.meta.get(EMIT)}
    written = [version(n) not in (0, None) for n in graph.graph.find_nodes(op="placeholder")]
    for point in points:
        graph.graph.erase_node(point)
    graph.recompile()

    def log(*args: Any) -> None:
        with contextlib.suppress(Exception):  # the same failure, most likely
            _log(graph, prefix, args, written)

    return log


def _log(module: GraphModule, prefix: Graph, args: Sequence[Any], written: list[bool]) -> None:
    if has_process_group():
        # One rank cannot repeat a collective, so it gives only the logs that need no value.
        for node in prefix.find_nodes(op="call_function", target=log_point):
            if not node.args:
                node.meta[EMIT]()
        return
    with Modes.current().restored(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copies = [
            x.clone() if isinstance(x, torch.Tensor) and (writes or not x.requires_grad) else x
            for x, writes in zip(args, written, strict=True)
        ]
        _Logging(module, graph=prefix).run(*copies, enable_io_processing=False)


class _Logging(Interpreter):
    def run_node(self, n: Node) -> Any:
        if n.target is log_point:
            return n.meta[EMIT](*self.fetch_args_kwargs_from_env(n)[0])
        return super().run_node(n)
