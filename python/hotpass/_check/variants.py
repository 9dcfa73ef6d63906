"""The altered copies of an ATen graph that a check compiles."""

from collections.abc import Iterable

from torch._ops import OpOverload
from torch.fx import Graph, Node

from hotpass._lowering.importer.operators import describe


def without_dropout(graph: Graph) -> Graph:
    """A copy of `graph` in which every rate of dropout is zero."""
    copy = Graph(graph.owning_module)
    for node in _copy_into(copy, graph.nodes).values():
        if isinstance(node.target, OpOverload):
            op = describe(node.target)
            if op.dropout_rate is None:
                continue
            name, _ = op.parameters[op.dropout_rate]
            if op.dropout_rate < len(node.args):
                node.update_arg(op.dropout_rate, 0.0)
            else:
                node.update_kwarg(name, 0.0)
    return copy


def up_to(last: Node) -> Graph:
    """A graph with no backward that takes the inputs and tangents of `last`'s, and returns it."""
    needed = {last, *ancestors(last)}
    nodes = (n for n in last.graph.nodes if n in needed or n.op in ("placeholder", "get_attr"))
    graph = Graph(last.graph.owning_module)
    copies = _copy_into(graph, nodes)
    for index, node in enumerate(copies.values()):
        node.meta.pop("partitioner_tag", None)
        node.meta.pop("recompute", None)
        if node.op == "placeholder":
            node.target = f"input_{index}"
    graph.output([copies[last]])
    return graph


def ancestors(node: Node) -> list[Node]:
    """The calls that `node` depends on, in order."""
    needed = set(node.all_input_nodes)
    for other in reversed(node.graph.nodes):
        if other in needed:
            needed.update(other.all_input_nodes)
    return [n for n in node.graph.nodes if n in needed and n.op == "call_function"]


def _copy_into(graph: Graph, nodes: Iterable[Node]) -> dict[Node, Node]:
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return copies
