"""Finds where the core's backward for unused outputs would differ from eager's.

The core drops the work whose values come from absent tangents alone. Eager skips the autograd nodes
that no tangent reaches. The two differ where a node gives something that ignores its tangent: the
zeros that `floor` sends back, or a counter that a custom backward updates.
"""

from collections.abc import Collection

import torch
from torch.fx import Node

from hotpass._compat.nodes import is_backward
from hotpass._lowering.core import Traced
from hotpass._lowering.importer import is_tangent
from hotpass._runtime.autograd_node import ZeroGradient

aten = torch.ops.aten

_READ_ONLY_TYPES = {aten.zeros_like.default, aten.new_zeros.default, aten.empty_like.default}
_EFFECTS = (aten.copy_.default, torch.ops.higher_order.with_effects)


def find_zero_gradients(traced: Traced) -> tuple[ZeroGradient, ...]:
    """The gradients that some tangent reaches as zeros only."""
    reach, flow = _reach(traced, ()), _reach(traced, _READ_ONLY_TYPES)
    count = sum(map(is_tangent, traced.graph.find_nodes(op="placeholder")))
    return tuple(
        ZeroGradient(i, tuple(k for k in range(count) if reach[node] >> k & 1))
        for i, node in enumerate(traced.gradients)
        if count > 1 and isinstance(node, Node) and reach[node] != flow[node]
    )


def backward_effects(traced: Traced) -> list[Node]:
    return [node for node in traced.graph.nodes if node.target in _EFFECTS and is_backward(node)]


def check_effects(traced: Traced) -> None:
    """Refuses a graph whose backward has an effect that may belong to an unused output."""
    effects = backward_effects(traced)
    if effects and sum(map(is_tangent, traced.graph.nodes)) > 1:
        flow = _reach(traced, _READ_ONLY_TYPES)
        if not all(flow[node] for node in effects):
            raise NotImplementedError("its backward has a side effect, and it has several outputs")


def _reach(traced: Traced, stops: Collection[object]) -> dict[Node, int]:
    """For each node, as bits, the tangents that lead to it without passing one of `stops`."""
    tangents = filter(is_tangent, traced.graph.find_nodes(op="placeholder"))
    reach = {node: 1 << k for k, node in enumerate(tangents)}
    for node in traced.graph.nodes:
        bits = reach.get(node, 0)
        if node.target not in stops and not isinstance(node.meta.get("val"), torch.SymInt):
            for source in node.all_input_nodes:
                bits |= reach[source]
        reach[node] = bits
    return reach
