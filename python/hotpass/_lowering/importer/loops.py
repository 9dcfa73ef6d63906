"""Finds the higher-order operators that the core runs as loops and scans."""

from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from hotpass._lowering.importer.calls import attribute, leaves
from hotpass._lowering.importer.examples import has_tensor_type, lone_symbols


class Loop(NamedTuple):
    """The arguments of `runtime.loop`, which docs/ir.md describes."""

    condition: Graph | None
    body: Graph
    carried: list[Any]
    sliced: list[Node]
    captured: list[Any]
    has_history: bool = False

    @property
    def regions(self) -> list[Graph]:
        return [self.body] if self.condition is None else [self.condition, self.body]


def find_loop(node: Node) -> Loop | None:
    """The loop that `node` is, if the IR has types for all that passes between its iterations."""
    args: Any = node.args
    name = _higher_order_name(node)
    if name == "scan" and args[2]:
        loop = Loop(None, _graph(args[0]), *map(list, args[1:4]))  # type: ignore[arg-type]
    elif name in ("while_loop", "while_loop_stack_output"):
        graphs = _graph(args[0]), _graph(args[1])
        loop = Loop(*graphs, list(args[2]), [], list(args[3]), name != "while_loop")
    else:
        return None
    examples = [*leaves(node.meta["val"]), *(x.meta["val"] for x in loop.sliced)]
    is_typed = all(has_tensor_type(x) or isinstance(x, torch.SymInt | None) for x in examples)
    return loop if is_typed and not node.kwargs else None


def find_combiner(node: Node) -> Graph | None:
    """The combiner, if `node` is an associative scan that captures nothing."""
    is_scan = _higher_order_name(node) == "associative_scan" and not node.args[2]
    return _graph(node.args[0]) if is_scan else None


def parameters_of(region: Graph) -> list[Any]:
    return [node.meta.get("val") for node in region.find_nodes(op="placeholder")]


def outer_symbols(region: Graph) -> set[sympy.Symbol]:
    """The symbols that the region needs and that none of its parameters gives a value to."""
    symbols: set[sympy.Symbol] = set()
    for node in region.nodes:
        for value in filter(has_tensor_type, leaves(node.meta.get("val"))):
            for symbol in free_symbols([*value.shape, *value.stride()]):
                if node.op == "placeholder" or not has_free_unbacked_symbols(symbol):
                    symbols.add(symbol)
    return symbols.difference(*map(lone_symbols, parameters_of(region)))


def _higher_order_name(node: Node) -> str | None:
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def _graph(node: Any) -> Graph:
    graph: Graph = attribute(node).graph
    return graph
