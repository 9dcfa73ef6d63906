"""Gives `nn.MultiheadAttention` our attention operator.

Dynamo leaves torch's `multi_head_attention_forward` as one call, which hides the call of
`scaled_dot_product_attention` inside it. So the same code is traced with that name bound to ours.
"""

import inspect
import types
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import functional

from hotpass._ops.attention import attention

MULTI_HEAD_ATTENTION = functional.multi_head_attention_forward
_TORCHS_ATTENTION = torch._C._nn.scaled_dot_product_attention


def multi_head_attention(keeps_draws: bool, /, *args: Any, **kwargs: Any) -> Any:
    """With `keeps_draws`, attention with dropout is left to torch, which draws eager's numbers."""
    original: Any = MULTI_HEAD_ATTENTION
    tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    if not (
        all(type(x) is FunctionalTensor for x in tensors)
        and inspect.isfunction(original)
        and original.__globals__.get("scaled_dot_product_attention") is _TORCHS_ATTENTION
    ):
        return original(*args, **kwargs)

    def attend(q: Any, k: Any, v: Any, mask: Any, dropout: float, is_causal: bool) -> torch.Tensor:
        if keeps_draws and dropout != 0:
            return _TORCHS_ATTENTION(q, k, v, mask, dropout, is_causal)
        return attention(None, q, k, v, mask, dropout, is_causal)

    names = original.__globals__ | {
        "scaled_dot_product_attention": attend,
        "has_torch_function": lambda tensors: False,  # the tracer's mode would call the original
    }
    rebound = types.FunctionType(
        original.__code__, names, None, original.__defaults__, original.__closure__
    )
    rebound.__kwdefaults__ = original.__kwdefaults__
    return rebound(*args, **kwargs)
