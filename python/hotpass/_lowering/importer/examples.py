"""Questions about the example values that a trace leaves on its nodes."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotpass._support.dtypes import DTYPES

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)


def has_tensor_type(value: Any) -> bool:
    """Whether the IR has a tensor type for `value`. Any other tensor is an `object`."""
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in DTYPES
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda")
        and not (value.is_nested or value.is_neg())
    )


def is_ragged(value: Any) -> bool:
    """Whether it is the size of a jagged tensor's ragged axis, which is no number."""
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def one_if_known(size: Any) -> Any:
    """Torch keeps a size such as `n // 2` as a formula, even if a guard has it broadcast as 1."""
    is_one_now = isinstance(size, torch.SymInt) and size.node.hint == 1
    return 1 if is_one_now and statically_known_true(size == 1) else size


def lone_symbols(value: Any) -> list[sympy.Symbol]:
    """The symbols that the type of `value` gives a value to."""
    sizes = [*value.shape, *value.stride()] if has_tensor_type(value) else [value]
    return [s.node.expr for s in sizes if isinstance(s, torch.SymInt) and s.node.expr.is_Symbol]


def symbol_of(number: torch.SymInt | torch.SymBool) -> sympy.Symbol | None:
    """The symbol that `number` is, if any. Torch writes a bool from a tensor as `u == 1`."""
    expression = expression_of(number)
    if isinstance(expression, sympy.Eq) and expression.rhs == 1:
        expression = expression.lhs
    return expression if expression.is_Symbol else None
