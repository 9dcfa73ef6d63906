"""Makes all that a custom backward returns depend on the gradients that it is given.

Eager does not call the backward of an `autograd.Function` that no gradient reaches. The core only
drops what is computed from absent gradients, so it would keep a term that ignores them, such as the
ones with which an auxiliary loss is injected.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hotpass._compat.nodes import example
from hotpass._lowering.corrections import own_function_calls
from hotpass._lowering.importer.calls import attribute

# Each adds something to its first argument.
_SUMS = {"add", "iadd", "sub", "isub", "rsub", "lerp"}
_SUMS |= {"addcmul", "addcdiv", "addmm", "addmv", "addr", "addbmm", "baddbmm"}
_READ_ONLY_TYPES = {"size", "dim", "numel", "stride"}


def tie_to_gradients(graph: GraphModule) -> None:
    for node in own_function_calls(graph):
        forward, backward = map(attribute, node.args[:2])
        _, saved = forward.graph.output_node().args[0]
        parameters = backward.graph.find_nodes(op="placeholder")
        _tie_results(backward, parameters[: len(parameters) - len(saved)])


def _tie_results(backward: GraphModule, gradients: list[Node]) -> None:
    vanishing = set(gradients)
    for node in backward.graph.nodes:
        if node.op != "output" and _vanishes(node, vanishing):
            if not node.users:
                return  # It writes, as a Triton kernel does, so the results' sources are not known.
            vanishing.add(node)
    output = backward.graph.output_node()
    loose = [node for node in output.all_input_nodes if node not in vanishing]
    with backward.graph.inserting_before(output):
        for node in loose:
            tied = backward.graph.call_function(_tied, (node, *gradients))
            tied.meta["example_value"] = example(node)
            output.replace_input_with(node, tied)
    if loose:
        backward.recompile()


def _vanishes(node: Node, vanishing: set[Node]) -> bool:
    """Whether the core drops it together with the nodes in `vanishing`."""
    name = getattr(node.target, "__name__", str(node.target))
    if name.endswith("_like") or name.startswith("new_") or name in _READ_ONLY_TYPES:
        return False
    if name.removesuffix("_") in _SUMS and node.users and node.args:
        first, *rest = (isinstance(term, Node) and term in vanishing for term in node.args)
        return first and any(rest)
    return not vanishing.isdisjoint(node.all_input_nodes)


def _tied(result: Any, *gradients: Any) -> Any:
    """`result`, under a condition that reads one element of each gradient and always holds."""
    if not _is_plain(result):
        return result
    corners = [g[(slice(1),) * g.ndim].sum().float() for g in gradients if _is_plain(g)]
    if not corners:
        return result
    total = functools.reduce(operator.add, (corner.to(result.device) for corner in corners))
    return torch.where(total.isnan() | (total == total), result, 0)


def _is_plain(x: Any) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and x.is_floating_point()
        and x.element_size() > 1
        and not is_traceable_wrapper_subclass(x)
    )
