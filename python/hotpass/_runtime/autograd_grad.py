"""Completes `torch.autograd.grad` by an output that its compiled graph also uses.

The engine stops at that output's node and gives only the gradient from outside the graph. So this
also collects the gradients of the node's other outputs, and takes them through the graph in eager.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from hotpass._compat.frames import never_a_frame
from hotpass._runtime.intermediates import Intermediates


@never_a_frame
def run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `torch.autograd._engine_run_backward`."""
    if kwargs.get("accumulate_grad") is not False or len(args) != 6:
        return original(*args, **kwargs)
    return _grad(original, *args, **kwargs)


@torch.compiler.disable
def _grad(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    *head, creates_graph, inputs, allows_unused = args
    asked = {i: found for i, x in enumerate(inputs) if (found := _find(x))}
    if not asked:
        return original(*args, **kwargs)

    nodes = list(dict.fromkeys(node for node, _ in asked.values()))
    edges = [[GradientEdge(node, slot) for slot in node.intermediates.slots] for node in nodes]
    copies = [list(node.intermediates.copies.get(output, ())) for node, output in asked.values()]
    targets = (*inputs, *(x for group in (*edges, *copies) for x in group))
    try:
        for node, output in asked.values():
            node.intermediates.asked.add(output)
        found = iter(original(*head, creates_graph, targets, True, **kwargs))
        results = [next(found) for _ in inputs]
        for node in nodes:
            tangents = {slot: next(found) for slot in node.intermediates.slots}
            if node.intermediates.asked:  # the node has not run: nothing beyond it was wanted
                _run_node(node, tangents, creates_graph)
        for (i, (node, output)), group in zip(asked.items(), copies, strict=True):
            outside = [results[i]] if output.is_view else []
            total = node.intermediates.totals.get(output)
            results[i] = _sum([total, *outside, *(next(found) for _ in group)])
    finally:
        for node in nodes:
            node.intermediates.asked, node.intermediates.totals = set(), {}
    if not allows_unused and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. "
            "Set allow_unused=True if this is the desired behavior."
        )
    return tuple(results)


def _find(target: Any) -> tuple[Any, Any] | None:
    """The node of a compiled graph that `target` is such an output of, and which one."""
    if isinstance(target, GradientEdge):
        nodes: list[Any] = [target.node]
    else:
        nodes = [getattr(x, "grad_fn", None) for x in (target, getattr(target, "_base", None))]
    for node in nodes:
        intermediates = getattr(node, "intermediates", None)
        if isinstance(intermediates, Intermediates) and (output := intermediates.find(target)):
            return node, output
    return None


def _run_node(node: Any, tangents: dict[int, Any], creates_graph: bool) -> None:
    by_slot = [tangents.get(slot) for slot in range(len(node._input_metadata))]
    with torch.set_grad_enabled(creates_graph):
        node.intermediates.backward(by_slot, to_inputs=False)


def _sum(gradients: Sequence[Any]) -> Any:
    present = [gradient for gradient in gradients if gradient is not None]
    return sum(present[1:], present[0]) if present else None
