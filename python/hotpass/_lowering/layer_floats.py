"""Gives each call of a layer function the floats in which its layer differs from the others.

ATen takes a float by value, so the function is traced with a recognisable marker for each, and the
markers are replaced in its text. Where its operators fuse as well without a constant, a float
becomes a value that the kernels get at launch, so that all layers share their code.
"""

import math
import re
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from hotpass._compat.nodes import is_backward
from hotpass._lowering.importer import Module

aten = torch.ops.aten

_TAKE_VALUES = (aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.bernoulli)
_NUMBER = re.compile(r"(?<=, )\d\.\d{9,}(?=[,)])")


def markers(count: int) -> list[float]:
    """Probabilities that no program contains."""
    return [math.modf((index + 1) * math.sqrt(1009) / math.e)[0] for index in range(count)]


def _dropout_scale(rate: float) -> float:
    return 1 / (1 - rate)


class FloatInputs:
    """The uses of the markers in a traced function."""

    def __init__(self, graph: Graph, count: int) -> None:
        self._markers = markers(count)
        users = [[n for n in graph.nodes if _takes(n, marker)] for marker in self._markers]
        scores = _before_softmax(graph) if count else set()
        # Written attention is only recognised with constant factors.
        self._at_launch = [all(map(_takes_values, u)) and scores.isdisjoint(u) for u in users]
        dropouts = [[node for node in u if "dropout" in str(node.target)] for u in users]
        self._is_rate = list(map(bool, dropouts))
        # Whether each marker is still there, and a dropout's scale is the one that `fill_in` knows.
        self.are_understood = all(users) and all(
            _takes(reader, _dropout_scale(marker))
            for marker, nodes in zip(self._markers, dropouts, strict=True)
            for node in nodes
            for reader in _readers_of_mask(node)
        )

    def fill_in(self, text: str, floats: Sequence[float], module: Module) -> str:
        """The function's text, for a layer with these floats."""
        header, *body = text.split("\n")
        spellings, definitions = {}, []
        for index, (marker, value) in enumerate(zip(self._markers, floats, strict=True)):
            spellings[repr(marker)] = repr(value)
            if self._at_launch[index]:
                spellings[repr(marker)] = name = f"%layer_float_{index}"
                definitions.append(f"  {name}: float = held(object({module.add_object(value)}))")
            elif self._is_rate[index]:
                spellings[repr(_dropout_scale(marker))] = repr(_dropout_scale(value))
        lines = (
            _NUMBER.sub(lambda found: spellings.get(found[0], found[0]), line) for line in body
        )
        return "\n".join([header, *definitions, *lines])


def _takes(node: Node, number: float) -> bool:
    return any(type(x) is float and x == number for x in (*node.args, *node.kwargs.values()))


def _takes_values(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _TAKE_VALUES


def _readers_of_mask(dropout: Node) -> list[Node]:
    return [reader for part in dropout.users if part.args[1] == 1 for reader in part.users]


def _before_softmax(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or ("softmax" in str(node.target) and not is_backward(node)):
            found.update(node.all_input_nodes)
    return found
