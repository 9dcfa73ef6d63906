"""The stand-in for the kernel of the causal_conv1d package."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Of [batch, channels, tokens] by [channels, taps]. No tap reaches into another document."""
    if activation not in (None, "silu", "swish"):
        return NotImplemented
    tokens, taps = x.size(2), weight.size(1)
    rows = x.transpose(1, 2).float()
    total = rows * weight[:, -1].float()
    for back in range(1, taps):
        term = F.pad(rows, (0, 0, back, 0))[:, :tokens] * weight[:, -1 - back].float()
        if seq_idx is not None:
            is_foreign = F.pad(seq_idx, (back, 0))[:, :tokens] != seq_idx
            term = term.masked_fill(is_foreign[..., None], 0)
        total = total + term
    if bias is not None:
        total = total + bias.float()
    return (total if activation is None else F.silu(total)).to(x.dtype).transpose(1, 2)
