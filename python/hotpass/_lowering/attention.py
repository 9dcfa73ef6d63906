"""Points each call of attention in a Dynamo graph at the version that traces our operators."""

import torch
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from hotpass._lowering import eager_rng
from hotpass._ops.attention import attention, layout_of
from hotpass._ops.flex_attention import flex_attention
from hotpass._ops.multi_head_attention import MULTI_HEAD_ATTENTION, multi_head_attention
from hotpass._ops.varlen_attention import varlen_attention

_VARLEN_ARGUMENTS = 10  # that every release passes by position


def substitute_attention(graph: GraphModule) -> None:
    has_changed = False
    for node in graph.graph.nodes:
        target = node.target
        if target is scaled_dot_product_attention:
            # Dynamo has run torch's own function, which shows the layout that eager gives.
            example = node.meta.get("example_value")
            is_plain = isinstance(example, torch.Tensor) and example.dim() == 4
            layout = layout_of(example) if is_plain and not example.is_nested else None
            node.target, node.args = attention, (layout, *node.args)
        elif target is MULTI_HEAD_ATTENTION:
            node.target, node.args = multi_head_attention, (eager_rng.is_chosen(graph), *node.args)
        elif str(target) == "flex_attention":
            node.target = flex_attention
        elif str(target) == "torch_attn._varlen_attn" and len(node.args) >= _VARLEN_ARGUMENTS:
            node.target = target if node.kwargs else varlen_attention
        has_changed |= node.target is not target
    if has_changed:
        graph.recompile()
