"""What Dynamo and AOTAutograd note on the nodes of a graph."""

from typing import Any

import torch
from torch.fx import Node


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def version(node: Node) -> int | None:
    value = example(node)
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
