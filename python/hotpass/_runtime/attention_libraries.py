"""Runs plain attention on cuDNN or on ATen's flash kernel, where one of them is faster than ours.

All three agree on the log-sum-exp, so forward and backward may run on different ones.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
CUDNN = 0  # and 1 is flash


def attend(library: int, causal: bool, scale: float, *tensors: Tensor) -> bool:
    """Takes q, k, v, out and lse, and for backward the gradients of out, q, k and v.

    Gives whether the library has taken the call and filled in the results.
    """
    q, k, v, out, lse, *gradients = tensors
    backends: Any = torch.backends.cuda
    # A library must also have a backward for these sizes.
    with torch.enable_grad():
        learned = [x.detach().requires_grad_(bool(gradients)) for x in (q, k, v)]
        call = backends.SDPAParams(*learned, None, 0.0, causal, q.size(1) != k.size(1))
        takes = (
            backends.can_use_cudnn_attention
            if library == CUDNN
            else backends.can_use_flash_attention
        )
        if not takes(call):
            return False
    try:
        if gradients:
            results = _backward(library, gradients[0], q, k, v, out, lse, causal, scale)
        else:
            results = _forward(library, q, k, v, causal, scale)
    except RuntimeError:  # as when there is no memory for its own results
        return False
    for target, result in zip(gradients[1:] or (out, lse), results, strict=False):
        target.copy_(result.view(target.shape))
    return True


def _forward(library: int, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    if library == CUDNN:
        return aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, causal, scale=scale
        )
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)


def _backward(library: int, *arguments: Any) -> Any:
    *heads, lse, causal, scale = arguments
    lengths, no_seed = (heads[1].size(2), heads[2].size(2)), lse.new_empty(2, dtype=torch.int64)
    if library == CUDNN:
        return aten._scaled_dot_product_cudnn_attention_backward(
            *heads, lse[..., None], *no_seed, None, None, None, *lengths, 0.0, causal, scale=scale
        )
    return aten._scaled_dot_product_flash_attention_backward(
        *heads, lse, None, None, *lengths, 0.0, causal, no_seed, no_seed[0], scale=scale
    )
