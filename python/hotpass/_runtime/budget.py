"""Keeps the steps of a compiled function within its memory budget."""

import dataclasses
import difflib
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from hotpass._budget import Budget, format_bytes
from hotpass._runtime.executable import Executable
from hotpass._support.errors import BudgetError, BudgetWarning, warn_once
from hotpass._support.lines import line_of_graph
from hotpass._support.location import outside_torch

Largest = list[tuple[torch.Tensor, tuple[int, ...]]]  # inputs, each with its largest shape


class _Call(threading.local):
    """The budgeted call that this thread is in."""

    largest: Largest | None = None
    is_first = False


_call = _Call()


def within_budget(
    compiled: Callable[..., Any], target: Callable[..., Any], budget: Budget
) -> Callable[..., Any]:
    """Calls `compiled`, and tells the graphs that this compiles how large the inputs may get."""
    declared = list(inspect.signature(target).parameters) if budget.shapes else []
    is_first = True

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        given = dict.fromkeys(declared) | dict(zip(declared, args, strict=False)) | kwargs
        outer = _call.largest, _call.is_first
        _call.largest, _call.is_first = _largest(budget, given, is_first), is_first
        try:
            result = compiled(*args, **kwargs)
        finally:
            _call.largest, _call.is_first = outer
        is_first &= not torch.is_grad_enabled()
        return result

    return call


@torch.compiler.disable
def _largest(budget: Budget, given: Mapping[str, Any], checks: bool) -> Largest:
    largest = []
    for name, shape in budget.shapes:
        value = given.get(name)
        if isinstance(value, torch.Tensor) and value.ndim == len(shape):
            largest.append((value, shape))
        elif checks and name not in given:
            nearest = difflib.get_close_matches(name, given, n=1, cutoff=0)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"max_shapes names {name!r}, which is not an input{hint}")
        elif checks and value is not None:
            found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value)
            raise ValueError(f"max_shapes gives {name!r} the shape {shape}, but it is {found}")
    return largest


class GraphBudget:
    """The budget of one graph: the user's, less what else its device holds when it is called."""

    def __init__(self, budget: Budget, graph: GraphModule, inputs: Sequence[Any]) -> None:
        self._total = budget.bytes
        self._line = outside_torch(line_of_graph(graph))
        self.sizes = largest_sizes(graph, inputs, _call.largest or [])
        self.takes_largest = _takes_largest(graph, inputs, _call.largest or [])
        self._device = max((x.device.index for x in inputs if _is_on_gpu(x)), default=-1)
        self._room: int | None = None  # the most that may be resident before a new plan is due

    def fit(self, executable: Executable) -> None:
        if not executable.trains:
            return
        inputs = executable.memory().input_bytes(self._device, {})
        other = max(resident_bytes(self._device) - inputs, 0)
        peak = other + executable.fit(self._device, self._total - other, self.sizes)
        self._room = inputs + other + self._total - peak if peak <= self._total else None
        if peak <= self._total:
            return
        problem = (
            f"A step of the code at {self._line} does not fit memory_budget="
            f'{format_bytes(self._total)}. The least that would do is "{format_bytes(peak)}"'
        )
        if other:
            problem += f", of which {format_bytes(other)} is held outside it"
        if _call.is_first:
            raise BudgetError(f"{problem}.", least=peak)
        warn_once(BudgetWarning, self._line, f"{problem}. It goes on with that.")

    def follow(self, step: Any, rebuild: Callable[[], Any]) -> Callable[..., Any]:
        """Runs `step`, and plans it anew once the optimizer's state, say, has taken its room."""

        def run(*args: Any) -> Any:
            nonlocal step
            if self._room is not None and resident_bytes(self._device) > self._room:
                step = dataclasses.replace(step, executable=rebuild())
            return step.run(*args)

        return run


def resident_bytes(device: int) -> int:
    """What torch has allocated on a GPU. It keeps no such count for the CPU."""
    if device < 0:
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


def largest_sizes(graph: GraphModule, inputs: Sequence[Any], largest: Largest) -> dict[str, int]:
    """The largest value of each of the graph's symbols that `largest` has a bearing on.

    An input that is not named follows those that have its shape now, or else its sizes.
    """
    sizes: dict[str, int] = {}
    placeholders = graph.graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        if not isinstance(value, torch.Tensor):
            continue
        alike = [pair for pair in largest if pair[0] is value] or [
            pair for pair in largest if pair[0].shape == value.shape
        ]
        for axis, size in enumerate(node.meta["example_value"].shape):
            if not (isinstance(size, torch.SymInt) and size.node.expr.is_Symbol):
                continue
            limits = [shape[axis] for _, shape in alike] or [
                limit
                for tensor, shape in largest
                for now, limit in zip(tensor.shape, shape, strict=True)
                if now == value.shape[axis]
            ]
            name = size.node.expr.name
            sizes[name] = max(sizes.get(name, 0), value.shape[axis], *limits)
    return sizes


def _takes_largest(graph: GraphModule, inputs: Sequence[Any], largest: Largest) -> bool:
    """False if the graph is only for a smaller size, such as a batch of 1."""
    return all(
        isinstance(size, torch.SymInt) or size >= limit
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for tensor, shape in largest
        if tensor is value
        for size, limit in zip(node.meta["example_value"].shape, shape, strict=True)
    )


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda
