"""The stand-in for GELU's tanh form where it is spelled out in elementary operators.

Their gradients are three times the arithmetic of `gelu`'s, which is too much for an epilogue.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def with_pow(self: Any, input: Tensor) -> Any:
    if not _gains(input):
        return NotImplemented
    # Autocast runs `pow` in float32, and the result then has that dtype too.
    return F.gelu(input.to(torch.pow(input, 3.0).dtype), approximate="tanh")


def with_products(self: Any, input: Tensor) -> Any:
    return F.gelu(input, approximate="tanh") if _gains(input) else NotImplemented


def _gains(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)
