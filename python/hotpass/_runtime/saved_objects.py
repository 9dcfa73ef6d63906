"""Takes what is not a tensor from a graph's forward to its backward."""

from typing import Any

import torch
from torch.fx import Graph

from hotpass._runtime.compiled import Compiled

_PLAIN = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, tuple, list, dict)


class SavedContext(int):
    """Carries any object from forward to backward. It is an `int` so that it can pass as a saved
    size, which autograd stores without looking at it."""

    value: Any = None


def has_objects(graph: Graph) -> bool:
    """Whether a value of the graph is opaque to torch, as a device mesh or a process group is."""
    values = (node.meta.get("val") for node in graph.nodes)
    return not all(value is None or isinstance(value, _PLAIN) for value in values)


class SavingObjects:
    """A compiled graph that may save such values. Autograd gets empty tensors in their place."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self.saved_tensors = compiled.saved_tensors
        self.saved_sizes = compiled.saved_sizes + 1

    def forward(self, args: list[Any]) -> list[Any]:
        results, context = self._compiled.forward(args), SavedContext()
        first = len(results) - self._compiled.saved_sizes - self.saved_tensors
        saved = enumerate(results[first : first + self.saved_tensors])
        context.value = {k: value for k, value in saved if not isinstance(value, torch.Tensor)}
        for k in context.value:
            results[first + k] = torch.empty(0)
        return [*results, context]

    def backward(self, args: list[Any]) -> list[Any]:
        first = self._compiled.saved_sizes
        for k, value in args.pop(first).value.items():
            args[first + k] = value
        return self._compiled.backward(args)
