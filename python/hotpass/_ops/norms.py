"""Norms that forward-mode differentiation can be traced through.

Torch's formulas fail on fake tensors if a norm has a weight or a bias, so those are applied after.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

# The position of each norm's weight, which its bias follows, and the axis that they start at.
AFFINE: dict[Callable[..., Any], tuple[int, int | None]] = {
    functional.layer_norm: (2, None),
    functional.group_norm: (2, 1),
    functional.batch_norm: (3, 1),
    functional.instance_norm: (3, 1),
    torch.layer_norm: (2, None),
    torch.group_norm: (2, 1),
}
NORMS = tuple(AFFINE)


def norm_then_affine(number: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Is `NORMS[number]`."""
    norm, given = NORMS[number], list(args)
    position, axis = AFFINE[norm]
    weight, bias = (
        given[i] if i < len(given) else kwargs.pop(name, None)
        for i, name in ((position, "weight"), (position + 1, "bias"))
    )
    given[position : position + 2] = [None] * len(given[position : position + 2])
    result = normed = norm(*given, **kwargs)
    trailing = (..., *[None] * (0 if axis is None else normed.ndim - axis - 1))
    result = result if weight is None else result * weight[trailing]
    result = result if bias is None else result + bias[trailing]
    return result.to(normed.dtype)  # type: ignore[no-any-return]
