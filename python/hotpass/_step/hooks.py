"""Finds what could tell a backward inside the program from one that autograd runs."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from hotpass._support.ranks import has_process_group

_HOOKS = operator.attrgetter("_backward_hooks"), operator.attrgetter("_post_accumulate_grad_hooks")
_HISTORY = operator.attrgetter("grad_fn")


class Watchers:
    """Is asked before each call, about the inputs that get a gradient."""

    def __init__(self) -> None:
        self._counts: list[int] = []
        self._node_hooks: list[Any] = []

    def find(self, tensors: Sequence[torch.Tensor]) -> str | None:
        if has_process_group():
            return "in a process group, collectives may wait for its gradients"
        if torch.is_anomaly_enabled():
            return "anomaly detection is on"
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            return "there are hooks on saved tensors"
        if any(map(_HISTORY, tensors)):
            return "it reaches a tensor that was computed outside the graph"
        if any(any(map(hooks, tensors)) for hooks in _HOOKS) or self._have_node_hooks(tensors):
            return "a tensor that it reaches has a hook"
        return None

    def _have_node_hooks(self, tensors: Sequence[torch.Tensor]) -> bool:
        """A hook on a tensor's accumulator lasts while that node does, and the node holds it."""
        counts = list(map(torch.Tensor._use_count, tensors))
        if counts != self._counts:
            held = (x for x, count in zip(tensors, counts, strict=True) if count > 1)
            self._node_hooks = [hooks for x in held if x.requires_grad for hooks in _hooks_on(x)]
            self._counts = counts
        return any(self._node_hooks)


def _hooks_on(tensor: torch.Tensor) -> list[Any]:
    """Python's hooks on a node share one dict, which only a handle gives access to."""
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    found = []
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            found.append(handle.hooks_dict_ref())
    return found
