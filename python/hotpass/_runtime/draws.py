"""The core's rules for random operators, restated over a source of its uniform numbers.

Each takes the same calls, and the same number of streams, as its rule in `src/ops`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

# Gives the next stream of float32 numbers in [0, 1), with the sizes and device of a tensor.
Uniform = Callable[[torch.Tensor], torch.Tensor]


def _bernoulli(uniform: Uniform, like: torch.Tensor, p: Any = 0.5) -> torch.Tensor:
    return uniform(like) < (p.to(like.device, torch.float32) if torch.is_tensor(p) else p)


def _between(uniform: Uniform, like: torch.Tensor, low: float = 0, high: float = 1) -> Any:
    x = (low + uniform(like) * (high - low)).to(like.dtype)
    return torch.where(x < x.new_tensor(high), x, low)


def _normal(uniform: Uniform, like: torch.Tensor, mean: float = 0, std: float = 1) -> Any:
    radius = (-2 * (uniform(like) + 2**-24).log()).sqrt()
    return radius * (uniform(like) * (2 * math.pi)).cos() * std + mean


def _exponential(uniform: Uniform, like: torch.Tensor, rate: float = 1) -> torch.Tensor:
    return -(uniform(like) + 2**-24).log() / rate


# For each operator: its formula, what makes its result, and where its settings start.
_DRAWS: dict[object, tuple[Callable[..., torch.Tensor], Any, int]] = {
    aten.bernoulli.default: (_bernoulli, torch.empty_like, 0),
    aten.bernoulli.p: (_bernoulli, torch.empty_like, 1),
    aten.bernoulli_.float: (_bernoulli, None, 1),
    aten.bernoulli_.Tensor: (_bernoulli, None, 1),
    aten.rand.default: (_between, torch.empty, 1),
    aten.rand_like.default: (_between, torch.empty_like, 1),
    aten.uniform_.default: (_between, None, 1),
    aten.randn.default: (_normal, torch.empty, 1),
    aten.randn_like.default: (_normal, torch.empty_like, 1),
    aten.normal_.default: (_normal, None, 1),
    aten.exponential_.default: (_exponential, None, 1),
}


def has_rule(op: object) -> bool:
    return op is aten.native_dropout.default or op in _DRAWS


def draw(op: Any, args: Any, kwargs: dict[str, Any], uniform: Uniform) -> Any:
    """The result of a call as compiled code gives it, or None if that leaves the call to torch."""
    if op is aten.native_dropout.default and args[2] is not False:
        x, kept = args[0], 1 - args[1]
        mask = uniform(x) < kept
        return x * mask * (1 / kept if kept else 0), mask
    if op not in _DRAWS or kwargs.get("pin_memory"):
        return None
    formula, make, first = _DRAWS[op]
    settings = {name: value for name, value in kwargs.items() if name != "generator"}
    result = args[0] if make is None else make(args[0], **settings)
    if result.dtype == torch.float64 or result.is_complex():
        return None
    return result.copy_(formula(uniform, result, *args[first:]))
