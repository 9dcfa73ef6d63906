"""Lets one trace serve every height and width, once an image's size has changed."""

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.functions import FloorDiv, IntTrueDiv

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


def ceil(original: Callable[..., SymNode], quotient: SymNode) -> SymNode:
    """`math.ceil(size / stride)`, which TensorFlow's "same" padding takes, stays among integers."""
    result = original(quotient)
    if isinstance(quotient.expr, IntTrueDiv) and not get_proxy_mode():
        size, stride = quotient.expr.args
        if stride.is_Integer and stride > 0:
            return SymNode(FloorDiv(size + stride - 1, stride), result.shape_env, int, result.hint)
    return result


def maximum(original: Callable[..., SymNode], left: SymNode, right: SymNode) -> SymNode:
    """Resolves the clamp of that padding at zero. Left in, it would make the expression of each
    layer's size several times as long as the last one's, and the trace would not end."""
    if type(right) is SymNode and left.is_int() and right.is_int() and not get_proxy_mode():
        gap = left.expr - right.expr
        for larger, sign in ((left, 1), (right, -1)) if gap.has(FloorDiv) else ():
            least = _bound(sign * gap, lowest=True)
            if least.is_Number and least > -1:
                return SymNode(larger.expr, left.shape_env, int, larger.hint)
    return original(left, right)


def _bound(size: sympy.Expr, *, lowest: bool) -> sympy.Expr:
    """A bound on a sum, with true divisions in place of those that round down."""
    total = sympy.Integer(0)
    for term, factor in size.as_coefficients_dict().items():
        if isinstance(term, FloorDiv) and term.args[1].is_Integer and term.args[1] > 0:
            dividend, divisor = term.args
            is_low = lowest == bool(factor > 0)
            term = (_bound(dividend, lowest=is_low) - (divisor - 1 if is_low else 0)) / divisor
        total += factor * term
    return total
