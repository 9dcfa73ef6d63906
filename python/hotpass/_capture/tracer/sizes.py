"""Makes the batch and the length symbolic in the first trace.

Dynamo would trace with fixed sizes, and then again once it has seen them change. A wrong guess
here is cheap: a size that has to match a weight's is fixed again by that match, and one that is
missed costs the second trace that Dynamo would have made anyway.
"""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.source import is_from_local_source
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext


def choose_dynamic_sizes(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    tx: Any,
    source: Any,
    static_shapes: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    context = original(tensor, tx, source, static_shapes, *args, **kwargs)
    if static_shapes or not config.automatic_dynamic_shapes or not _is_batch(tensor, source):
        return context
    for axis in _varying_axes(tensor):
        fixed_by_user = axis in getattr(tensor, "_dynamo_static_indices", ())
        if (
            context.dynamic_sizes[axis] in (DimDynamic.STATIC, DimDynamic.DUCK)
            and not fixed_by_user
        ):
            context.dynamic_sizes[axis] = DimDynamic.DYNAMIC
    return context


def fix_gradient_buffer(
    original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Keeps the gradient of a fixed-size tensor fixed when it is cut from a buffer, as DDP's are.

    Torch would make the buffer symbolic, guard on it, and compare each pair of gradients in sympy.
    """
    context = original(tensor, *args, **kwargs)
    is_fixed = all(size == DimDynamic.STATIC for size in context.dynamic_sizes)
    if (
        not is_fixed
        or not tensor.is_leaf
        or tensor._is_view()
        or hasattr(context, "inner_contexts")
    ):
        return context
    if tensor.grad is None or (buffer := tensor.grad._base) is None:
        return context
    fixed: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.STATIC] * buffer.ndim)
    return dataclasses.replace(context, view_base_context=fixed)


def identify_code(original: Callable[..., Any], code: types.CodeType, *args: Any) -> Any:
    """Keeps apart what Dynamo learns from the copies of a function that `entry.py` makes.

    It would take a student's widths for a change in the teacher's, and make them symbolic.
    """
    return dataclasses.replace(original(code, *args), name=f"{code.co_name} at {id(code):#x}")


def _is_batch(tensor: torch.Tensor, source: Any) -> bool:
    """Whether a tensor was passed in, as opposed to being the state of a module or a closure."""
    if type(tensor) is not torch.Tensor or not is_from_local_source(source, only_allow_input=True):
        return False
    return not source.guard_source.is_unspecialized_nn_module() and ".grad" not in source.name


def _varying_axes(tensor: torch.Tensor) -> Sequence[int]:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        is_image = tensor.dtype == torch.uint8 and tensor.ndim == 4
        return [0] if is_image else range(tensor.ndim)  # token ids, labels and masks have no width
    if tensor.ndim == 3:
        return [0, 1]  # batch, length, width
    return range(min(tensor.ndim, 1))
