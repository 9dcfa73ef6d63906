"""Lets one trace serve every size of image, and gives a resized one the dtype that eager does."""

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.nn import functional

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


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """On a GPU, autocast resizes in float32. Torch's trace of `interpolate` bypasses it."""
    if function.value is functional.interpolate and torch.is_autocast_enabled("cuda"):
        names = inspect.signature(functional.interpolate).bind(*args, **kwargs).arguments
        mode = names["mode"].as_python_constant() if "mode" in names else "nearest"
        if _is_widened(names["input"].as_proxy().node.meta["example_value"], mode):
            names["input"] = names["input"].call_method(tx, "float", [], {})
            args, kwargs = [names.pop("input")], dict(names)
    return original(function, tx, args, kwargs)


def _is_widened(x: torch.Tensor, mode: str) -> bool:
    # These two are then written in Python, and reach no operator that autocast knows.
    is_indexing = mode in ("bilinear", "trilinear") and torch.are_deterministic_algorithms_enabled()
    return (
        x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and mode != "area"
        and not is_indexing
    )
