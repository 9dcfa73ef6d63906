"""Spells out a Dynamo graph, so that two graphs can be compared whatever their nodes are named."""

from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from hotpass._torch.importer.calls import attribute


def tokens(graph: GraphModule) -> Iterator[Any]:
    """The structure, callees and constants of `graph`. Equal tokens mean equal behaviour."""
    numbers: dict[Node, int] = {}

    def spell(value: Any) -> Iterator[Any]:
        if isinstance(value, Node):
            yield f"%{numbers[value]}"
        elif isinstance(value, GraphModule):
            yield from tokens(value)
        elif isinstance(value, slice):
            yield from spell(("slice", value.start, value.stop, value.step))
        elif isinstance(value, dict):
            yield from spell(("dict", *value.items()))
        elif isinstance(value, (tuple, list)):
            yield f"{'tuple' if isinstance(value, tuple) else 'list'} of {len(value)}"
            for item in value:
                yield from spell(item)
        elif value is None or type(value) in (bool, int, float, complex, str):
            yield repr(value)  # which tells 1 from 1.0 and True
        else:
            yield value

    yield from spell(graph.meta.get("_checkpoint_context_fn"))
    for node in graph.graph.nodes:
        numbers[node] = len(numbers)
        yield node.op
        if node.op == "get_attr":
            yield from spell(attribute(node))
        elif node.op != "placeholder":
            yield from spell((node.target, node.args, node.kwargs))
