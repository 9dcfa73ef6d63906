"""Keeps the step of a stock Adam or AdamW whole on its way to the core.

As torch writes it, a step breaks the graph twice, takes dozens of operators for each parameter,
and has the learning rate compiled in. Here it is one operator, in the graph of the clipping before
it, and its settings are inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define(
    "adam(Tensor[] parameters, Tensor[] gradients, Tensor[] means, Tensor[] squares,"
    " Tensor[] steps, Tensor rate, Tensor beta1, Tensor beta2, Tensor epsilon, Tensor? decay,"
    " bool decoupled, bool maximize) -> Tensor[]"
)


def is_stock(optimizer: Any) -> bool:
    """Whether `step` below does what this optimizer's own does."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"]]
    gradients = (p.grad for p in parameters if p.grad is not None)
    return not (
        hasattr(optimizer, "found_inf")  # a gradient scaler leaves the unscaling to the step
        or len(set(parameters)) < len(parameters)
        or any(group["amsgrad"] or group["differentiable"] for group in groups)
        or any(type(g) is not Tensor or g.is_sparse or g.is_complex() for g in gradients)
    )


def step(optimizer: Any) -> None:
    """Dynamo traces this in place of the optimizer's `step`."""
    if hasattr(optimizer, "found_inf"):  # never so while tracing; asking makes it a guard
        raise AssertionError("a gradient scaler needs torch's own step")
    with torch.no_grad():
        for group in optimizer.param_groups:
            lists: list[list[Tensor]] = [[], [], [], [], [], []]
            parameters, gradients, means, squares, unused, steps = lists
            optimizer._init_group(group, parameters, gradients, means, squares, unused, steps)
            if not parameters:
                continue
            decay = group["weight_decay"]
            new = torch.ops.hotpass.adam(
                parameters,
                gradients,
                means,
                squares,
                steps,
                _number(group["lr"]),
                _number(group["betas"][0]),
                _number(group["betas"][1]),
                _number(group["eps"]),
                None if decay == 0 else _number(decay),
                group["decoupled_weight_decay"],
                group["maximize"],
            )
            torch._foreach_copy_(parameters + means + squares + steps, new)


def _number(value: float | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.reshape(())
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _in_eager(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    steps: Sequence[Tensor],
    rate: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    decay: Tensor | None,
    decoupled: bool,
    maximize: bool,
) -> list[Tensor]:
    """The new parameters, then the new means, squares and steps."""
    from torch.optim.adam import adam

    new = [[x.clone() for x in xs] for xs in (parameters, means, squares, steps)]
    adam(
        new[0],
        list(gradients),
        new[1],
        new[2],
        [],
        new[3],
        foreach=False,
        decoupled_weight_decay=decoupled,
        amsgrad=False,
        beta1=float(beta1),
        beta2=float(beta2),
        lr=float(rate),
        weight_decay=0.0 if decay is None else float(decay),
        eps=float(epsilon),
        maximize=maximize,
    )
    return [x for xs in new for x in xs]


def _shapes(parameters: Any, gradients: Any, means: Any, squares: Any, steps: Any, *_: Any) -> Any:
    return [
        x.new_empty_strided(x.shape, x.stride()) for x in (*parameters, *means, *squares, *steps)
    ]


_library.impl("adam", _in_eager, "CompositeExplicitAutograd")
torch.library.register_fake("hotpass::adam", _shapes, lib=_library)
