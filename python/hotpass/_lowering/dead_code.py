"""Keeps AOTAutograd from removing unused calls, which in eager may raise or move a generator.

The core removes them instead, all but their checks: see `src/passes/unused_checks.h`.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node

from hotpass._compat.nodes import is_backward


@contextlib.contextmanager
def keeping_unused_calls() -> Iterator[None]:
    is_impure = Node.is_impure

    def is_kept(node: Node, *args: bool, **kwargs: bool) -> bool:
        return _computes(node) or is_impure(node, *args, **kwargs)

    with mock.patch.object(Node, "is_impure", is_kept):
        yield


def _computes(node: Node) -> bool:
    """Whether it is a call of forward, other than for a view or a number."""
    if not isinstance(node.target, (OpOverload, HigherOrderOperator)) or is_backward(node):
        return False
    is_number = isinstance(node.meta.get("val"), (int, float, *torch.types.py_sym_types))
    return not is_number and not getattr(node.target, "is_view", False)
