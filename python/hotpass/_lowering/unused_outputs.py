"""Finds the side effects of backward, which eager skips if they belong to an unused output.

The core only drops the work whose values come from absent tangents, and so would keep an effect
that ignores them, such as a counter that a custom backward updates.
"""

import torch
from torch.fx import Node

from hotpass._compat.nodes import is_backward
from hotpass._lowering.core import Traced
from hotpass._lowering.importer import is_tangent

aten = torch.ops.aten

_READ_ONLY_TYPES = {aten.zeros_like.default, aten.new_zeros.default, aten.empty_like.default}
_EFFECTS = (aten.copy_.default, torch.ops.higher_order.with_effects)


def backward_effects(traced: Traced) -> list[Node]:
    return [node for node in traced.graph.nodes if node.target in _EFFECTS and is_backward(node)]


def check_effects(traced: Traced) -> None:
    """Refuses a graph whose backward has an effect that may belong to an unused output."""
    effects = backward_effects(traced)
    may_be_unused = effects and sum(map(is_tangent, traced.graph.nodes)) > 1
    if may_be_unused and not _computed_from_tangents(traced).issuperset(effects):
        raise NotImplementedError("its backward has a side effect, and it has several outputs")


def _computed_from_tangents(traced: Traced) -> set[Node]:
    found: set[Node] = set()
    for node in traced.graph.nodes:
        reads = node.target not in _READ_ONLY_TYPES
        reads = reads and not isinstance(node.meta.get("val"), torch.SymInt)
        if is_tangent(node) or (reads and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found
