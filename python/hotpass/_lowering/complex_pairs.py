"""Multiplies complex numbers as pairs of reals, as rotary embeddings need.

The IR has no complex dtype. But `view_as_real(view_as_complex(x) * z)` starts and ends with real
tensors, so it becomes `hotpass.multiply_pairs(x, view_as_real(z))`, which has a rule.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from hotpass._ops.complex_pairs import MULTIPLY_PAIRS

aten = torch.ops.aten

_SAME_ELEMENTS = (aten.clone.default, aten.detach.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


def multiply_as_pairs(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        product = operand = node.args[0]
        while product.target in _SAME_ELEMENTS:
            product = product.args[0]
        if _is_product(product):
            with graph.inserting_before(node):
                node.target, node.args = MULTIPLY_PAIRS, _factors(product, node)
            _erase_replaced(operand)


def _erase_replaced(node: Node) -> None:
    """The core would run an unused call that it has no rule for, in case it raises."""
    is_replaced = node.target in (*_SAME_ELEMENTS, *_RESHAPES, aten._conj.default, aten.mul.Tensor)
    if is_replaced and not node.users and not node._erased and node.meta["val"].is_complex():
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            _erase_replaced(operand)


def _is_product(node: Node) -> bool:
    if node.target is not aten.mul.Tensor:
        return False
    factors = [arg.meta.get("val") if isinstance(arg, Node) else None for arg in node.args]
    result = node.meta["val"]
    return all(
        isinstance(x, torch.Tensor) and (x.dtype, x.device) == (result.dtype, result.device)
        for x in factors
    )


def _factors(product: Node, user: Node) -> tuple[Any, ...]:
    """The two factors as pairs, and whether each is conjugated."""
    (a, conjugates_a), (b, conjugates_b) = (_pairs(arg, user) for arg in product.args)
    return a, b, conjugates_a, conjugates_b


def _pairs(node: Any, user: Node) -> tuple[Node, bool]:
    """A real tensor with a last axis of 2, and whether `node` is its conjugate."""
    if node.target is aten.view_as_complex.default:
        return node.args[0], False
    if node.target in _SAME_ELEMENTS:
        return _pairs(node.args[0], user)
    if node.target is aten._conj.default:
        pairs, is_conjugate = _pairs(node.args[0], user)
        return pairs, not is_conjugate
    if node.target in _RESHAPES:
        pairs, is_conjugate = _pairs(node.args[0], user)
        # Strides may not allow a view where a `clone` was skipped, and the core needs none.
        view = aten.expand.default if node.target is aten.expand.default else aten.view_copy.default
        return _add(user, view, pairs, [*node.args[1], 2]), is_conjugate
    if _is_product(node):
        return _add(user, MULTIPLY_PAIRS, *_factors(node, user)), False
    if node.meta["val"].is_conj():
        return _add(user, aten.view_as_real.default, _add(user, aten._conj.default, node)), True
    return _add(user, aten.view_as_real.default, node), False


def _add(user: Node, target: Any, *args: Any) -> Node:
    """A new node, with the line and the marks of the one that it is made for."""
    node = user.graph.call_function(target, args)
    with user.meta["val"].fake_mode:
        value = target(*torch.fx.map_arg(args, lambda arg: arg.meta["val"]))
    node.meta = {**user.meta, "val": value}
    return node
