"""The race's check of a contestant's gradients against a float32 run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from field import Job
from torch import Tensor
from torch.nn import Module
from workloads import Workload

Gradients = list[Tensor | None]


def _take_gradients(model: Module) -> Gradients:
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return gradients


def gradients_of(
    workload: Workload | Job, model: Module, forward: Callable, inputs: Any, device: str
) -> Gradients:
    with workload.precision(device):
        loss = workload.loss(forward, inputs)
    loss.backward()
    return _take_gradients(model)


def gradients_of_step(step: Callable, optimizer: torch.optim.AdamW, inputs: Any) -> Gradients:
    """Reads them from Adam's first moment, after a step from zero that leaves the weights alone."""
    (group,) = optimizer.param_groups
    group["lr"] = 0.0
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
    _, norm = step(inputs)
    scale = max(1.0, float(norm)) / (1 - group["betas"][0])  # undoes clipping and averaging
    return [optimizer.state[p]["exp_avg"] * scale for p in group["params"]]


def gradient_error(
    got: Gradients, workload: Workload | Job, model: Module, inputs: Any, device: str
) -> float:
    """The worst parameter's error, as a multiple of eager's own error."""
    reference = workload.build(device).train(model.training)
    reference.load_state_dict(model.state_dict())
    eager = gradients_of(workload, reference, reference, inputs, device)
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    workload.backward_in_float32(reference.float(), inputs)
    exact = _take_gradients(reference)
    if any((g is None) != (x is None) for g, x in zip(got, exact, strict=True)):
        return math.inf

    floor = 1e-6 * max(x.norm() for x in exact if x is not None)
    errors = [
        float((g - x).norm() / ((e - x).norm() + 1e-3 * x.norm() + floor))
        for g, e, x in zip(got, eager, exact, strict=True)
        if x is not None
    ]
    return max(math.inf if math.isnan(error) else error for error in errors)
