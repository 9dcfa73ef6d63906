"""Lets one trace serve every height and width, once an image's size has changed."""

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic

_CONVOLUTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)

# Elsewhere a tensor with four axes may as well be attention's, whose last size had better be fixed.
_convolving: "weakref.WeakSet[types.CodeType]" = weakref.WeakSet()


def note_convolutions(output: Any, graph: GraphModule, *args: Any, **kwargs: Any) -> None:
    parts = (part for part in graph.modules() if isinstance(part, GraphModule))
    if any(node.target in _CONVOLUTIONS for part in parts for node in part.graph.nodes):
        _convolving.add(output.root_tx.f_code)


def vary_together(
    original: Callable[..., Any], tensor: torch.Tensor, tx: Any, *args: Any, **kwargs: Any
) -> Any:
    """Dynamo would make the height symbolic, and trace once more when the width changes."""
    context = original(tensor, tx, *args, **kwargs)
    if tensor.ndim not in (4, 5) or tx.output.root_tx.f_code not in _convolving:
        return context
    sizes, fixed_by_user = context.dynamic_sizes, getattr(tensor, "_dynamo_static_indices", ())
    if DimDynamic.DYNAMIC in sizes[2:]:
        for axis in range(2, tensor.ndim):
            if sizes[axis] is DimDynamic.STATIC and axis not in fixed_by_user:
                sizes[axis] = DimDynamic.DYNAMIC
    return context


def without_guards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ATen picks a convolution's back end by thresholds on its sizes, and does so again in each
    call. A trace only asks in order to learn the result's memory format."""
    context = TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    with shapes.suppress_guards() if shapes else contextlib.nullcontext():
        return original(*args, **kwargs)


def floor_divide(original: Callable[..., Any], x: Any, y: Any) -> Any:
    """Torch's own version, in the size of a pooling's result, guards on the remainder."""
    return x // y
