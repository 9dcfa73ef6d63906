"""What it means for a compiled function to match eager."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves, tree_map_only

from hotpass._runtime.executable import Executable


@dataclass
class Observed:
    """All that a caller can see of one forward and backward."""

    outputs: list
    inputs: list
    gradients: list


def observe(function: Callable[..., Any], inputs: Any, *, exact: bool = False) -> Observed:
    """Runs `function` on a copy of `inputs`, then backward. `exact` runs both in float64."""
    inputs = tree_map_only(torch.Tensor, _widened if exact else _copy, inputs)
    if exact:
        inputs = tree_map_only(
            torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, inputs
        )
    torch.manual_seed(0)
    outputs = tree_leaves(function(*inputs))
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    ends = [output for output in outputs if getattr(output, "requires_grad", False)]
    gradients = []
    if sources and ends:
        gradients = torch.autograd.grad(ends, sources, list(map(_tangent, ends)), allow_unused=True)
    return Observed(outputs, tensors, list(gradients))


def assert_matches(got: Observed, want: Observed, exact: Callable[[], Observed] | None) -> None:
    """Compares with eager. Without `exact`, which gives a float64 run, values are not compared."""
    for part in ("outputs", "inputs", "gradients"):
        ours, eager = getattr(got, part), getattr(want, part)
        assert len(ours) == len(eager), f"{len(ours)} {part}, not {len(eager)}"
        for k, (a, b) in enumerate(zip(ours, eager, strict=True)):
            name = f"{part}[{k}]"
            assert _kind(a) == _kind(b), f"{name} is {_kind(a)}, not {_kind(b)}"
            if exact is not None and b is not None:
                _assert_close(name, a, b, lambda part=part, k=k: getattr(exact(), part)[k])
    # Autograd lays out gradients by its own rules.
    for k, (a, b) in enumerate(zip(got.outputs, want.outputs, strict=True)):
        assert _strides(a) == _strides(b), (
            f"outputs[{k}] of {tuple(a.shape)} has strides {a.stride()}, not {b.stride()}"
        )


@contextlib.contextmanager
def calls_left_to_torch():
    """Gives a set that collects the operators for which the compiler generates no code."""
    names = set()
    load = Executable._load

    def watched(executable, name, program):
        names.update(program.calls)
        return load(executable, name, program)

    with mock.patch.object(Executable, "_load", watched):
        yield names


def _assert_close(name, got, want, exact):
    """Within torch's default tolerance of eager, or else about as near the truth as eager is."""
    try:
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text: f"{name}: {text}")
    except AssertionError:
        if not (isinstance(want, torch.Tensor) and want.is_floating_point()):
            raise
        truth = exact().detach().double()
        got, eager = got.detach().double(), want.detach().double()
        rtol, atol = default_tolerances(want.dtype)
        eager_error = (eager - truth).nan_to_num(0, 0, 0).abs().max().item()
        near_truth = torch.isclose(got, truth, rtol, atol + 2 * eager_error, equal_nan=True)
        if not (near_truth | torch.isclose(got, eager, rtol, atol, equal_nan=True)).all():
            raise


def _kind(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.device, value.requires_grad
    return type(value)


def _strides(value):
    """Those that say where an element is."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.numel():
        return None
    return [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]


def _copy(tensor):
    """With the same strides, and the same memory around it."""
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def _widened(tensor):
    if not tensor.is_floating_point():
        return _copy(tensor)
    return tensor.detach().to(torch.float64, copy=True).requires_grad_(tensor.requires_grad)


def _tangent(output):
    """The same numbers in every dtype."""
    numbers = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return numbers.bfloat16().to(output.device, output.dtype)
