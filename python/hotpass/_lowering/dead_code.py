"""Keeps AOTAutograd from removing unused calls that still have an effect in eager."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from hotpass import _core
from hotpass._compat.nodes import is_backward, is_random
from hotpass._lowering.importer.calls import leaves

_INDEX_NAMES = ("index", "indices", "target")


@contextlib.contextmanager
def keeping_unused_calls(*, draws: bool) -> Iterator[None]:
    """A lookup raises on a bad index. With `draws`, calls that move a generator are kept too."""
    is_impure = Node.is_impure

    def is_kept(node: Node, *args: bool, **kwargs: bool) -> bool:
        may_raise = _is_lookup(node) or _is_check(node)
        return may_raise or (draws and is_random(node)) or is_impure(node, *args, **kwargs)

    with mock.patch.object(Node, "is_impure", is_kept):
        yield


def mark_unused_lookups(graph: Graph) -> None:
    """The core checks the indices of those that it has a rule for. The others have to run."""
    for node in graph.nodes:
        if not node.users and _is_lookup(node) and not _core.has_rule(str(node.target)):
            node.meta["hotpass_effect"] = True


def _is_check(node: Node) -> bool:
    """Torch 2.11 drops the call that raises for a singular matrix."""
    return node.target is torch.ops.aten._linalg_check_errors.default and not is_backward(node)


def _is_lookup(node: Node) -> bool:
    position = _index_position(node.target) if isinstance(node.target, OpOverload) else None
    if position is None or is_backward(node):
        return False
    indices = (x for x in leaves(node.args[position : position + 1]) if isinstance(x, Node))
    dtypes = {getattr(x.meta.get("val"), "dtype", None) for x in indices}
    return bool(dtypes) and dtypes <= {torch.int32, torch.int64}


@functools.cache
def _index_position(op: OpOverload) -> int | None:
    names = [argument.name for argument in op._schema.arguments] if op.namespace == "aten" else []
    return next((k for k, name in enumerate(names) if name in _INDEX_NAMES), None)
