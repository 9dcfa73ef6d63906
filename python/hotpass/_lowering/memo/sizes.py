"""Remembers arithmetic on symbolic sizes, since a trace repeats the same few sums and tests."""

from collections.abc import Callable
from typing import Any

from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.sym_node import SymNode


def binary(original: Callable[..., SymNode], left: SymNode, right: Any) -> SymNode:
    """Takes the place of one of `SymNode`'s operators."""
    shapes: Any = left.shape_env
    if not (_is_backed(left) and _is_backed(right)) or get_proxy_mode():
        return original(left, right)
    return _once(shapes, (original, left._expr, right._expr), original, left, right)


def wrap_int(original: Callable[..., SymNode], node: SymNode, number: int) -> SymNode:
    if type(number) is not int or node.shape_env is None:
        return original(node, number)
    return _once(node.shape_env, number, original, node, number)


def wrap_tensor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `FunctionalTensor.__new__`, which works out the size of a storage that
    nothing reads. Out of the tracer's sight, that arithmetic can be remembered."""
    with disable_proxy_modes_tracing():
        return original(*args, **kwargs)


def _is_backed(node: Any) -> bool:
    return type(node) is SymNode and type(node._hint) in (int, bool) and node.shape_env is not None


def _once(shapes: Any, key: object, compute: Callable[..., SymNode], *args: Any) -> SymNode:
    known = vars(shapes).setdefault("hotpass_sizes", {})
    if (first := known.get(key)) is None:
        first = known[key] = compute(*args)
    if type(first) is not SymNode:
        return first
    node = SymNode.__new__(SymNode)  # a tracer tells nodes apart by their identity
    node.__dict__ = first.__dict__.copy()
    return node
