"""Eager implementations of the operators that otherwise exist only in the core."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hotpass._ops.attention import like_projection, new_result
from hotpass._ops.flex_attention import FULL, PARTIAL, TILE


def _attention(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Any:
    mask, dropout, causal, scale = settings
    out = scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale)
    scores = _scores(q, k) * scale
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    # Only `varlen_attn` shows the log-sum-exp, and it is never causal by that flag.
    return new_result(q, v).copy_(out), scores.logsumexp(-1)


def _attention_backward(gradient: Tensor, *args: Any, is_biased: bool = False) -> Any:
    q, k, v, mask, _, _, *settings = args
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        if is_biased:
            mask = mask.detach().expand(*q.shape[:3], k.size(2)).requires_grad_()
        out, _ = _attention(inputs[0], inputs[1], inputs[2], mask, *settings)
        gradients = torch.autograd.grad(out, inputs + [mask] * is_biased, gradient)
    return [*map(_like_projection, gradients[:3]), *(_widened(g) for g in gradients[3:])]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _like_projection(x: Tensor) -> Tensor:
    return like_projection(x).copy_(x)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return _widened(q) @ _widened(k).mT


def _scores_backward(gradient: Tensor, q: Tensor, k: Tensor) -> Any:
    d_q, d_k = gradient @ _widened(k), gradient.mT @ _widened(q)
    return like_projection(q).copy_(d_q), like_projection(k).copy_(d_k)


def _attend(modified: Tensor, v: Tensor, mask: Tensor, classes: Tensor | None) -> Any:
    if classes is not None:
        each = classes.repeat_interleave(TILE, 2).repeat_interleave(TILE, 3)
        each = each[..., : mask.size(2), : mask.size(3)]
        mask = (each == FULL) | ((each == PARTIAL) & mask)
    scores = modified.where(mask, -torch.inf)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    finite = scores.masked_fill(is_empty, 0)
    out = finite.softmax(-1).masked_fill(is_empty, 0).to(v.dtype) @ v
    return out, finite.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf), scores.amax(-1)


def _flex_attention(modified: Tensor, v: Tensor, _: Tensor, q: Tensor, *more: Any) -> Any:
    out, lse, peaks = _attend(modified, v, *more[1:])
    return new_result(q, v).copy_(out), lse, peaks


def _flex_attention_backward(gradient: Tensor, d_lse: Tensor, _: Tensor, *args: Any) -> Any:
    with torch.enable_grad():
        modified, v = (x.detach().requires_grad_() for x in args[:2])
        results = _attend(modified, v, *args[2:])[:2]
        d_modified, d_v = torch.autograd.grad(results, (modified, v), (gradient, d_lse))
    return d_modified.contiguous(), _like_projection(d_v)


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "hotpass.attention.default": _attention,
    "hotpass.attention_backward.default": _attention_backward,
    "hotpass.biased_attention_backward.default": partial(_attention_backward, is_biased=True),
    "hotpass.scores.default": _scores,
    "hotpass.scores_backward.default": _scores_backward,
    "hotpass.flex_attention.default": _flex_attention,
    "hotpass.flex_attention_backward.default": _flex_attention_backward,
}
