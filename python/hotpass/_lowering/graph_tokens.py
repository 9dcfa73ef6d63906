"""Spells out a Dynamo graph, so that two graphs can be compared whatever their nodes are named."""

import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from hotpass._lowering.importer.calls import attribute
from hotpass._lowering.layer_graph import LayerGraph


def tokens(graph: GraphModule) -> Iterator[Any]:
    """The structure, callees and constants of `graph`. Equal tokens mean equal behaviour."""
    names = {node: f"%{number}" for number, node in enumerate(graph.graph.nodes)}
    yield from spell(graph.meta.get("_checkpoint_context_fn"), names)
    for node in names:
        yield node.op
        if node.op == "get_attr":
            yield from spell(attribute(node), names)
        elif node.op != "placeholder":
            yield from spell((node.target, node.args, node.kwargs), names)


def spell(value: Any, names: Mapping[Node, Any]) -> Iterator[Any]:
    if isinstance(value, Node):
        yield names[value]
    elif isinstance(value, GraphModule):
        yield from tokens(value)
    elif isinstance(value, slice):
        yield from spell(("slice", value.start, value.stop, value.step), names)
    elif isinstance(value, dict):
        yield from spell(("dict", *value.items()), names)
    elif isinstance(value, (tuple, list)):
        yield f"{'tuple' if isinstance(value, tuple) else 'list'} of {len(value)}"
        for item in value:
            yield from spell(item, names)
    elif value is None or type(value) in (bool, int, float, complex, str):
        yield repr(value)  # which tells 1 from 1.0 and True
    else:
        yield value


def same_tokens(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(itertools.starmap(_same_token, itertools.zip_longest(first, second)))


def _same_token(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, LayerGraph) and isinstance(second, LayerGraph):  # from a nested stack
        return same_tokens(tokens(first.body), tokens(second.body))
    if isinstance(first, types.FunctionType) and isinstance(second, types.FunctionType):
        return first.__code__ is second.__code__ and _same_closure(first, second)
    is_value = type(first) is type(second) and not isinstance(first, torch.Tensor)
    return is_value and (first == second) is True


def _same_closure(first: types.FunctionType, second: types.FunctionType) -> bool:
    """Dynamo makes a function for each of DTensor's calls, which holds the placements."""
    try:
        return (first.__closure__, first.__defaults__) == (second.__closure__, second.__defaults__)
    except Exception:  # it holds a tensor
        return False
