"""Counts a router's choices without waiting for the GPU.

`bincount(ids, minlength=n)` has a size that depends on the largest id. If the ids are the indices
of a `topk` over at most n columns, the size is n.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserFunctionVariable
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotpass._compat.nodes import example, version

_RESHAPES = ("reshape", "view", "flatten", torch.reshape, torch.flatten)


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.bincount and _has_known_size(args, kwargs):
        return UserFunctionVariable(_count).call_function(tx, args, kwargs)  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def call_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    if name == "bincount" and _has_known_size([tensor, *args], kwargs):
        return UserFunctionVariable(_count).call_function(tx, [tensor], kwargs)  # type: ignore[arg-type]
    return original(tensor, tx, name, args, kwargs)


def _has_known_size(args: Any, kwargs: Any) -> bool:
    if (len(args), list(kwargs)) != (1, ["minlength"]):
        return False
    ids, length = args[0].realize(), kwargs["minlength"].realize()
    if not (ids.is_tensor() and length.is_python_constant()):
        return False
    columns = _columns(ids.as_proxy().node)
    return columns is not None and statically_known_true(columns <= length.as_python_constant())


def _count(ids: torch.Tensor, minlength: int) -> torch.Tensor:
    return (ids[:, None] == torch.arange(minlength, device=ids.device)).sum(0)


def _columns(ids: Node) -> Any:
    """How many columns the `topk` has whose indices these are, in any order."""
    if example(ids).ndim != 1 or example(ids).dtype != torch.int64:
        return None
    node: Any = ids
    while version(node) == 0 and (rearranged := _rearranged(node)) is not None:
        node = rearranged
    if node.target is not operator.getitem or node.args[1] != 1 or version(node) != 0:
        return None
    topk = node.args[0]
    if topk.target not in ("topk", torch.topk) or not topk.args:
        return None
    axis = topk.args[2] if len(topk.args) > 2 else topk.kwargs.get("dim", -1)
    return example(topk.args[0]).shape[axis] if isinstance(axis, int) else None


def _rearranged(node: Any) -> Any:
    """The node that has the same elements, if this one is its reshape or its sorted values."""
    if node.target is operator.getitem and node.args[1] == 0:
        sort = node.args[0]
        return sort.args[0] if sort.target in ("sort", torch.sort) and sort.args else None
    return node.args[0] if node.target in _RESHAPES and node.args else None
