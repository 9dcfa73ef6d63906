"""What Dynamo and AOTAutograd note on the nodes of a graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, Proxy

_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def version(node: Node) -> int | None:
    value = example(node)
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


def note_first_version(original: Callable[..., Proxy], *args: Any, **kwargs: Any) -> Proxy:
    """Sees each new input of a graph. Torch writes into some fake tensors while it makes them."""
    proxy = original(*args, **kwargs)
    proxy.node.meta["hotpass_first_version"] = version(proxy.node) or 0
    return proxy


def may_be_written(node: Node) -> bool:
    """An inference tensor has no version, so it counts as written."""
    return version(node) != node.meta.get("hotpass_first_version", 0)


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def mark_backward(node: Node) -> None:
    """The nodes that are traced from it inherit the mark."""
    node.meta["partitioner_tag"] = "is_backward"


def is_random(node: Node) -> bool:
    target = node.target
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def has_second_name(node: Node) -> bool:
    """Whether a call such as `y.contiguous()` has returned this very tensor, as another node."""
    return any(example(x) is example(node) and _returns_its_input(x) for x in node.graph.nodes)


def _returns_its_input(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    writes = name.endswith("_") or node.target in _IN_PLACE
    return not writes and any(example(x) is example(node) for x in node.all_input_nodes)
