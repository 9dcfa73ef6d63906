"""What the core asks of torch in order to run a convolution or a GEMM on a GPU."""

from typing import Any

import torch

_EVERY_ENGINE = 1 << 16


def settings() -> int:
    """The user's settings, as the bits that `src/runtime/library_settings.h` reads."""
    cudnn: Any = torch.backends.cudnn
    is_reproducible = torch.are_deterministic_algorithms_enabled()
    times = cudnn.benchmark and not is_reproducible
    precision = torch.backends.cuda.matmul.fp32_precision
    flags = (
        cudnn.enabled,
        cudnn.conv.fp32_precision == "tf32",
        cudnn.deterministic or is_reproducible,
        precision == "tf32",
        precision not in ("tf32", "ieee", "none"),
    )
    timed_engines = (cudnn.benchmark_limit or _EVERY_ENGINE) if times else 0
    return sum(flag << bit for bit, flag in enumerate((*flags, timed_engines)))


def convolve(role: int, x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, *args: Any) -> None:
    """With ATen, writes the tensor at position `role` among the three, from the other two."""
    *geometry, groups = args
    surplus = [0] * (x.dim() - 2)
    if role == 2:
        y.copy_(torch.ops.aten.convolution(x, weight, None, *geometry, False, surplus, groups))
        return
    wanted = [role == 0, role == 1, False]
    gradients = torch.ops.aten.convolution_backward(
        y, x, weight, None, *geometry, False, surplus, groups, wanted
    )
    (x, weight)[role].copy_(gradients[role])
