"""The marks that come from a node's place in the program, whatever its operator."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from hotpass._compat.nodes import is_backward
from hotpass._lowering.importer.literals import quote
from hotpass._support.lines import line_of_node

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def context_marks(node: Node) -> list[str]:
    marks = []
    if is_backward(node):
        marks.append("backward")
    elif (policy := node.meta.get("recompute")) is not None:
        marks.append("recompute" if policy in _RECOMPUTE and not _ends_region(node) else "save")
    if node.kwargs.get("pin_memory") or node.target is torch.ops.aten._pin_memory.default:
        marks.append("effect")  # or an equal tensor would be made as a copy, which is not pinned
    if line := line_of_node(node):
        marks.append(f"at {quote(str(line))}")
    return marks


def _ends_region(node: Node) -> bool:
    """Whether a checkpointed node's result may feed another checkpointed region.

    It is kept then, or that region would be recomputed all the way from this one's inputs.
    """
    region = node.meta.get("ac_graph_id")
    return any(
        user.op == "output" or user.meta.get("ac_graph_id", region) != region
        for user in _users(node)
        if user.op == "output" or not is_backward(user)
    )


def _users(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _users(user) if user.target is operator.getitem else [user]
