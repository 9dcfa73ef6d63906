"""Traces `associative_scan`, in both of its modes, as one call of `_ops/associative_scan.py`."""

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._dynamo.variables import UserFunctionVariable
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.utils import redirect_to_mode
from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from hotpass._ops import associative_scan as ours

# A checkpoint is traced under these modes, which refuse an operator that has no rule for them.
for _operator in (associative_scan_op, scan_op, while_loop_op, while_loop_stack_output_op):
    for _mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        if _mode not in _operator.python_key_table:
            redirect_to_mode(_operator, _mode)


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if function.get_code() is not associative_scan.__code__:
        return original(function, tx, args, kwargs)
    mode = inspect.signature(associative_scan).bind(*args, **kwargs).arguments.get("combine_mode")
    if mode is None or mode.as_python_constant() != "generic":
        return original(function, tx, args, kwargs)
    # Dynamo would trace the whole tree of slices. Its operator wants a pointwise combiner.
    with mock.patch("torch._inductor.utils.is_pointwise_use", lambda use: True, create=True):
        return UserFunctionVariable(_generic).call_function(tx, args, kwargs)  # type: ignore[arg-type]


def call_operator(
    original: Callable[..., Any], tx: Any, operator: Any, *rest: Any, **named: Any
) -> Any:
    """Dynamo has traced the operator's functions, and now adds its call."""
    return original(
        tx, ours.associative_scan if operator is associative_scan_op else operator, *rest, **named
    )


def trace_backward_step(original: Callable[..., Any], step: Any, *rest: Any, **named: Any) -> Any:
    """A step of `scan`'s backward may pass a gradient on as it is, which `scan` then refuses."""
    return original(
        lambda *args: tree_map_only(torch.Tensor, torch.clone, step(*args)), *rest, **named
    )


def _generic(
    combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    leaves, spec = tree_flatten(xs)
    count, dim = len(leaves), range(leaves[0].ndim)[dim]

    def on_leaves(*both: torch.Tensor) -> list[torch.Tensor]:
        result = combine_fn(tree_unflatten(both[:count], spec), tree_unflatten(both[count:], spec))
        return [x.clone() for x in tree_leaves(result)]  # the operator allows no aliases

    leaves = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    results = associative_scan_op(on_leaves, leaves, ())
    return tree_unflatten([(x.flip(0) if reverse else x).movedim(0, dim) for x in results], spec)
