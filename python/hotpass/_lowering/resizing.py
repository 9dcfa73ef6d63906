"""`interpolate`, traced so that it keeps eager's checks and eager's gradient operator.

Torch traces it as indexing, whose gradient is a scatter with atomic adds. The core writes ATen's
`upsample_*_backward` as a gather.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import functional

_GRADIENT_BY_MODE = {
    (mode, axes): getattr(torch.ops.aten, f"{name}{axes}d_backward")
    for axes, linear in enumerate(("linear", "bilinear", "trilinear"), 1)
    for mode, name in (
        ("nearest", "upsample_nearest"),
        ("nearest-exact", "_upsample_nearest_exact"),
        (linear, f"upsample_{linear}"),
    )
}
GRADIENTS = frozenset(_GRADIENT_BY_MODE.values())


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    def resize(x: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(
            x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )

    axes = input.dim() - 2
    factors = None if recompute_scale_factor else scale_factor
    if not isinstance(factors, (list, tuple)):
        factors = [factors] * axes
    has_plain_factors = all(isinstance(factor, (int, float, type(None))) for factor in factors)
    gradient = _GRADIENT_BY_MODE.get((mode, axes))
    if gradient and not antialias and has_plain_factors and _is_plainly_traced(input):
        settings = [bool(align_corners), *factors] if "linear" in mode else factors
        result: torch.Tensor = _Resize.apply(input, resize, gradient, settings)  # type: ignore[no-untyped-call]
    else:
        result = resize(input)
    if mode != "area":  # which is pooling
        for length in (*input.shape[2:], *result.shape[2:]):
            torch._check(length > 0, lambda: "Input and output sizes should be greater than 0")
    return result


def _is_plainly_traced(x: torch.Tensor) -> bool:
    """Whether AOTAutograd will differentiate it, with no subclass or other transform between."""
    is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    return type(x) is FunctionalTensor and x.requires_grad and not is_dual


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, resize: Callable[..., Any], operator: Any, settings: Any
    ) -> Any:
        result = resize(x)
        ctx.operator, ctx.arguments = operator, (result.shape[2:], x.shape, *settings)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.operator(gradient, *ctx.arguments), None, None, None
