"""Eager implementations of the operators that otherwise exist only in the core."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> Any:
    mask, dropout, causal, scale = settings
    out = scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale)
    return torch.empty_like(q).copy_(out), None  # only the core's own backward reads the second


def _attention_backward(gradient: torch.Tensor, *args: Any) -> Any:
    q, k, v, mask, _, _, *settings = args
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out, _ = _attention(inputs[0], inputs[1], inputs[2], mask, *settings)
        gradients = torch.autograd.grad(out, inputs, gradient)
    return [g.transpose(1, 2).contiguous().transpose(1, 2) for g in gradients]


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "hotpass.attention.default": _attention,
    "hotpass.attention_backward.default": _attention_backward,
}
