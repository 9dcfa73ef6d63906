"""Traces plain torch code in place of another library's operators, so that their work fuses."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.fx.node import map_arg


class Substitute(NamedTuple):
    """Both functions take the operator's arguments."""

    function: Callable[..., Any]
    is_faster: Callable[..., bool] | None = None  # gets examples of the tensors


# By the operator's whole schema, so that a release which changes one keeps its own code.
SUBSTITUTES: dict[str, Substitute] = {}


def substitute_operators(graph: GraphModule) -> None:
    has_changed = False
    for node in graph.graph.nodes:
        if not isinstance(node.target, OpOverload) or node.target.namespace == "aten":
            continue
        substitute = SUBSTITUTES.get(str(node.target._schema))
        if substitute is None:
            continue
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["example_value"])
        if substitute.is_faster is None or substitute.is_faster(*args, **kwargs):
            node.target, has_changed = substitute.function, True
    if has_changed:
        graph.recompile()
