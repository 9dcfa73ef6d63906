"""Lowers the variant of a graph that draws eager's random numbers.

`_runtime/recomputation.py` says when that is needed. In this variant torch makes each dropout mask
and picks the kernel for attention with dropout, and no draw is removed for being unused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from hotpass._compat.nodes import is_backward, is_random
from hotpass._lowering.guards import guard_on
from hotpass._ops.dropout import EAGER_BERNOULLI, EAGER_DROPOUT
from hotpass._runtime.recomputation import needs_eager_rng, remembering_rng

aten = torch.ops.aten

_KEY = "hotpass_eager_rng"


def choose_variant(parts: Sequence[GraphModule], inputs: Sequence[Any]) -> None:
    """Marks the parts of a Dynamo graph, if the call that is being compiled needs this variant."""
    if not needs_eager_rng(_device(inputs)):
        return
    for part in parts:
        part.meta[_KEY] = True
        for node in part.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
            rate = node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p", 0)
            if rate != 0:
                node.target = attention_by_torch
                part.recompile()


def is_chosen(graph: GraphModule) -> bool:
    return _KEY in graph.meta


def attention_by_torch(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Under this name, the call is not replaced by Hotpass's attention operator."""
    return scaled_dot_product_attention(*args, **kwargs)


def rewrite_draws(graph: Graph) -> None:
    """Rewrites the random calls in the forward of an ATen graph."""
    for node in graph.nodes:
        if is_random(node) and not is_backward(node):
            node.meta["hotpass_effect"] = True
            if node.target is aten.native_dropout.default:
                node.target = EAGER_DROPOUT
            elif _fills_noise(node):
                node.target = EAGER_BERNOULLI


def _fills_noise(node: Node) -> bool:
    """Whether it was `empty_like(x).bernoulli_(p)`, which is traced as if `x` were contiguous."""
    is_bernoulli = node.target is aten.bernoulli.p and not node.kwargs
    return is_bernoulli and node.all_input_nodes[0].target is aten.empty_like.default


def guard_variant(
    run: Callable[..., Any], graph: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Keeps a graph that draws random numbers to the calls that need its variant."""
    device, is_eager = _device(inputs), is_chosen(graph)
    guard_on(
        f"a checkpoint {'may' if is_eager else 'will not'} repeat the call's random numbers",
        lambda: needs_eager_rng(device) == is_eager,
    )
    return remembering_rng(run, device, is_eager)


def _device(inputs: Sequence[Any]) -> int:
    """The one whose generator tells calls apart."""
    return next((x.device.index for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda), -1)
