"""Finds the outputs of a Dynamo graph that other outputs are computed from."""

import collections
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from hotpass._compat.nodes import example
from hotpass._lowering.importer.calls import leaves
from hotpass._runtime.intermediates import OutputUses
from hotpass._runtime.overlaps import storage_of


def find_output_uses(graph: GraphModule) -> OutputUses | None:
    """Nothing if fewer than two outputs need a gradient.

    It follows storages, so that writes and views count. It may report a use that is not there: the
    results of one opaque call, such as a layer's, all count as used by each other.
    """
    returned = leaves(graph.graph.output_node().args[0])
    outputs = {i: s for i, node in enumerate(returned) for s in _storages([node])}
    if len(outputs) < 2:
        return None
    # Sets of outputs, as bits: those that lie in each storage, and those that it is computed from.
    held: dict[int, int] = collections.defaultdict(int)
    sources: dict[int, int] = collections.defaultdict(int)
    for i, storage in outputs.items():
        held[storage] |= 1 << i
    inputs = graph.graph.find_nodes(op="placeholder")
    unused = set(_storages(x for x in inputs if getattr(example(x), "is_leaf", False)))  # weights
    made: dict[int, float] = {}  # when each storage first appears
    newest_weight = -1  # when the last weight came into use
    for time, node in enumerate(graph.graph.nodes):
        if node.op in ("call_function", "call_method", "call_module"):
            bits = 0
            read, results = set(_storages(node.all_input_nodes)), _storages([node])
            if results and not unused.isdisjoint(read):
                unused, newest_weight = unused - read, time
            # An opaque call may make one result before it uses a weight for another.
            made.update(dict.fromkeys(set(results) - read, time - (len(results) > 1) / 2))
            for storage in read:
                bits |= held[storage] | sources[storage]
            for storage in (results or _written(node)) if bits else ():
                sources[storage] |= bits
    times = {i: made.get(storage, -1) for i, storage in outputs.items()}
    dependents = {
        i: [k for k, other in outputs.items() if other != own and sources[other] >> i & 1]
        for i, own in sorted(outputs.items(), key=lambda output: times[output[0]])
    }
    return OutputUses(dependents, early={i for i, time in times.items() if time < newest_weight})


def _written(node: Node) -> list[int]:
    """A call that gives nothing, as `x[i] = y` does, may write into its first argument."""
    return _storages(leaves(node.args[:1])) if example(node) is None else []


def _storages(nodes: Iterable[Any]) -> list[int]:
    """Those of the nodes' tensors that a gradient may flow through."""
    storages = []
    for node in nodes:
        if not isinstance(node, Node):
            continue
        if example(node) is None:
            storages += _storages(user for user in node.users if user.target is operator.getitem)
        for value in leaves(example(node)):
            if not isinstance(value, torch.Tensor):
                continue
            if not torch._C._has_storage(value):  # under `vmap`, it hides `requires_grad` too
                storages.append(id(value))
            elif value.requires_grad:
                storages.append(storage_of(value))
    return storages
