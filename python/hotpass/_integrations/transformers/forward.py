"""The `forward` of transformers' experts, over Hotpass's routing and grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor

from hotpass._ops.routing import Routing, compute_dtype


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def layer(name: str) -> tuple[Tensor, Tensor | None]:
        weights = getattr(module, name)
        biases = getattr(module, name + "_bias") if module.has_bias else None
        return weights if module.is_transposed else weights.mT, biases

    k = top_k_index.size(-1)
    up, up_biases = layer("gate_up_proj" if module.has_gate else "up_proj")
    routing = Routing(*torch.ops.hotpass.route(top_k_index, up.size(0)))
    rows = routing.linear(routing.spread(hidden_states.to(compute_dtype(up)), k), up, up_biases)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = routing.linear(rows, *layer("down_proj"), gates=top_k_weights)
    return routing.gather(rows, k).to(hidden_states.dtype)
