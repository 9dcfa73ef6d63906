"""`interpolate`, traced so that it keeps eager's checks and eager's gradient operator.

Torch traces it as indexing, whose gradient is a scatter with atomic adds. The core reads the pixels
of `hotpass.resize` by formulas, and writes ATen's `upsample_*_backward` as a gather.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import functional

from hotpass._ops.resizing import RESIZE

_GRADIENT_BY_MODE = {
    (mode, axes): getattr(torch.ops.aten, f"{name}{axes}d_backward")
    for axes, linear in enumerate(("linear", "bilinear", "trilinear"), 1)
    for mode, name in (
        ("nearest", "upsample_nearest"),
        ("nearest-exact", "_upsample_nearest_exact"),
        (linear, f"upsample_{linear}"),
    )
}
GRADIENTS = frozenset(
    (
        *_GRADIENT_BY_MODE.values(),
        torch.ops.aten._upsample_bilinear2d_aa_backward,
        torch.ops.aten._upsample_bicubic2d_aa_backward,
    )
)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    axes = input.dim() - 2
    factors = _for_each_axis(None if recompute_scale_factor else scale_factor, axes)
    gradient = _GRADIENT_BY_MODE.get((mode, axes))
    has_rule = (
        gradient is not None
        and not antialias
        and all(isinstance(factor, (int, float, type(None))) for factor in factors)
        and _is_plainly_traced(input)
    )
    is_valid = not recompute_scale_factor and (align_corners is None or "linear" in mode)
    sizes = _exact_sizes(input, size, scale_factor) if has_rule and is_valid else None

    def resize(x: torch.Tensor) -> Any:
        if sizes is not None:
            return RESIZE(x, sizes, mode, bool(align_corners))
        return functional.interpolate(
            x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )

    if has_rule and input.requires_grad:
        settings = [bool(align_corners), *factors] if "linear" in mode else factors
        result: torch.Tensor = _Resize.apply(input, resize, gradient, settings)  # type: ignore[no-untyped-call]
    else:
        result = resize(input)
    if mode != "area":  # which is pooling
        for length in (*input.shape[2:], *result.shape[2:]):
            torch._check(length > 0, lambda: "Input and output sizes should be greater than 0")
    return result


def _for_each_axis(setting: Any, axes: int) -> list[Any]:
    return list(setting) if isinstance(setting, (list, tuple)) else [setting] * axes


def _exact_sizes(x: torch.Tensor, size: Any, scale_factor: Any) -> list[Any] | None:
    """The result's sizes, if those alone say where it samples. A fractional factor does too."""
    axes = x.dim() - 2
    given = _for_each_axis(scale_factor if size is None else size, axes)
    if (size is None) == (scale_factor is None) or len(given) != axes:
        return None
    if size is not None:
        return given if all(isinstance(n, (int, torch.SymInt)) for n in given) else None
    if any(factor % 1 for factor in given):
        return None
    return [n * int(factor) for n, factor in zip(x.shape[2:], given, strict=True)]


def _is_plainly_traced(x: torch.Tensor) -> bool:
    """Whether AOTAutograd sees its floats, with no subclass or other transform between."""
    is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    return type(x) is FunctionalTensor and x.is_floating_point() and not is_dual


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
