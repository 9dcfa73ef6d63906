"""Corrects the types that torch predicts for `unique` and `unique_consecutive`."""

from collections.abc import Callable
from typing import Any

import torch


def predict(
    original: Callable[..., Any],
    mode: Any,
    operator: Any,
    x: torch.Tensor,
    dim: int | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, ...]:
    if dim is not None:
        is_flat = x.dim() == 1 and operator is torch.ops.aten.unique_consecutive.default
        dim = None if is_flat else dim % max(x.dim(), 1)
    values, *integers = original(mode, operator, x, dim, *args, **kwargs)
    if dim is not None and x.is_cpu and x.numel() != 0:  # one slice lies after the other
        values = values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim)
        values = values.new_empty_strided(values.shape, values.stride())
    return values, *(t.new_empty(t.shape, dtype=torch.int64) for t in integers)
