"""Turns torch's SymPy expressions into the IR's integer expressions."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter


@dataclass(frozen=True)
class Formula:
    """A Python function that evaluates an expression which the IR cannot express."""

    source: str

    @staticmethod
    def of(
        expression: sympy.Basic, symbols: Iterable[sympy.Symbol], kind: type, in_backward: bool
    ) -> "Formula":
        body = (_BackwardPrinter if in_backward else PythonPrinter)().doprint(expression)
        return Formula(f"lambda {', '.join(map(str, symbols))}: {kind.__name__}({body})")

    def __call__(self, *values: float) -> Any:
        return _evaluate(self.source)(*values)


class _BackwardPrinter(PythonPrinter):
    """Torch's derivatives are C++, where a division by zero is no error."""

    def _print_FloatTrueDiv(self, expr: sympy.Expr) -> str:
        return f"divide({', '.join(map(self.doprint, expr.args))})"

    _print_IntTrueDiv = _print_FloatTrueDiv


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


@functools.cache
def _evaluate(source: str) -> Any:
    return eval(source, {"divide": _divide, "math": math, "torch": torch})


class ExpressionWriter:
    """Writes integer expressions, and conditions as 0 or 1.

    `name` is asked for the name of each symbol, and of each part that the IR cannot express.
    """

    def __init__(self, name: Callable[[sympy.Basic], str]) -> None:
        self._name = name
        self._written: dict[sympy.Basic, str] = {}

    def write(self, expression: sympy.Basic) -> str:
        """The expression, in parentheses unless it is a name, a call or a whole number."""
        text = self._written.get(expression)
        if text is None:
            text = self._integer(expression) or self._condition(expression)
            self._written[expression] = text = text or self._name(expression)
        return text

    def _integer(self, expression: sympy.Basic) -> str | None:
        if expression.is_Integer:
            return str(expression) if expression >= 0 else f"({expression})"
        if isinstance(expression, sympy.Piecewise):
            return self._piecewise(expression)
        if isinstance(expression, functions.Identity):
            return self.write(expression.args[0])
        operands = expression.args
        if not operands or not all(operand.is_integer for operand in operands):
            return None
        if expression.is_Add:
            return self._join(" + ", operands)
        if expression.is_Mul:
            return self._join(" * ", operands)
        if isinstance(expression, functions.FloorDiv):
            return self._join(" // ", operands)
        if isinstance(expression, (functions.Mod, functions.PythonMod, sympy.Mod)):
            return self._join(" % ", operands)
        if isinstance(expression, (functions.Max, sympy.Max)):
            return self._fold("max", operands)
        if isinstance(expression, (functions.Min, sympy.Min)):
            return self._fold("min", operands)
        if isinstance(expression, sympy.Abs):
            return self._fold("max", (operands[0], -operands[0]))
        if isinstance(expression, (sympy.Pow, functions.PowByNatural)):
            base, exponent = operands
            if exponent.is_Integer and exponent > 0:
                return self._join(" * ", [base] * int(exponent))
        return None

    def _condition(self, expression: sympy.Basic) -> str | None:
        operands = expression.args
        if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return "1" if expression else "0"
        if isinstance(expression, sympy.And):
            return self._fold("min", operands)
        if isinstance(expression, sympy.Or):
            return self._fold("max", operands)
        if isinstance(expression, sympy.Not):
            return f"(1 - {self.write(operands[0])})"
        if not expression.is_Relational or not all(operand.is_integer for operand in operands):
            return None
        gap = operands[0] - operands[1]
        margins = {">=": [gap], ">": [gap - 1], "<=": [-gap], "<": [-gap - 1]}
        tests = [f"nonneg({self.write(m)})" for m in margins.get(expression.rel_op, [gap, -gap])]
        holds = tests[0] if len(tests) == 1 else f"min({tests[0]}, {tests[1]})"
        return f"(1 - {holds})" if expression.rel_op == "!=" else holds

    def _piecewise(self, expression: sympy.Piecewise) -> str | None:
        if not all(value.is_integer for value, _ in expression.args):
            return None
        *cases, (otherwise, _) = expression.args
        text = self.write(otherwise)
        for value, condition in reversed(cases):
            holds = self.write(condition)
            text = f"({holds} * {self.write(value)} + (1 - {holds}) * {text})"
        return text

    def _join(self, operator: str, operands: Iterable[sympy.Basic]) -> str:
        return f"({operator.join(map(self.write, operands))})"

    def _fold(self, function: str, operands: Iterable[sympy.Basic]) -> str:
        return functools.reduce(lambda a, b: f"{function}({a}, {b})", map(self.write, operands))
