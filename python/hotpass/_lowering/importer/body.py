"""The lines of an IR function, and the spelling of the types and numbers in them."""

import itertools
from collections.abc import Iterable
from typing import Any

import sympy
import torch

from hotpass._lowering.importer.examples import expression_of, has_tensor_type, one_if_known
from hotpass._lowering.importer.expressions import ExpressionWriter, Formula
from hotpass._lowering.importer.literals import device_name, literal
from hotpass._lowering.importer.module import Module
from hotpass._lowering.importer.offsets import Offsets
from hotpass._support.dtypes import DTYPES


class Body:
    """Spelling a number may add a line that computes it, so spell it before its user is added."""

    def __init__(self, module: Module) -> None:
        self.lines: list[str] = []
        self.offsets = Offsets()
        self.floats: dict[sympy.Basic, str] = {}  # the value that holds each symbolic float
        self.definitions: dict[sympy.Basic, str] = {}  # of symbols that need no value of their own
        self.in_backward = False  # of the node that is being written
        self._module = module
        self._expressions = ExpressionWriter(self._symbol_for)
        self._numbers = itertools.count()

    def add(self, result_type: str, call: str) -> str:
        """Adds a call that has no node in the graph, and returns the name of its result."""
        name = f"%_{next(self._numbers)}"
        self.lines.append(f"{name}: {result_type} = {call}")
        return name

    def type_of(self, value: Any) -> str:
        if has_tensor_type(value):
            return self.tensor_type(value, value.stride(), self.offsets.of(value))
        if isinstance(value, (float, torch.SymFloat)):
            return "float"
        if isinstance(value, (int, torch.SymInt, torch.SymBool)):
            return f"int({self.integer(value)})"
        return "none" if value is None else "object"

    def tensor_type(self, value: torch.Tensor, strides: Iterable[Any], offset: Any = 0) -> str:
        sizes = self._integers(map(one_if_known, value.shape))
        layout, offset = f"{{{self._integers(strides)}}}", self.integer(offset)
        start = "" if offset == "0" else f"+({offset})"
        return f"{DTYPES[value.dtype]}[{sizes}]{layout}{start}@{device_name(value.device)}"

    def constant(self, value: Any) -> str:
        """An argument that is not the result of an operator."""
        if isinstance(value, (torch.SymInt, sympy.Expr)):
            expression = expression_of(value)
            return str(expression) if expression.is_Integer else f"({self.integer(value)})"
        if isinstance(value, torch.SymFloat):
            return self._float(expression_of(value))
        if isinstance(value, torch.SymBool):
            return self._evaluate(expression_of(value), bool, "object")
        return literal(value) or f"object({self._module.add_object(value)})"

    def integer(self, value: Any) -> str:
        if isinstance(value, int):
            return str(int(value))
        return self._expressions.write(expression_of(value))

    def _integers(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.integer, values))

    def _float(self, expression: sympy.Basic) -> str:
        if expression.is_number:
            return repr(float(expression))
        if expression not in self.floats:
            self.floats[expression] = self._evaluate(expression, float, "float")
        return self.floats[expression]

    def _symbol_for(self, expression: sympy.Basic) -> str:
        """The symbol that stands for `expression`, computed in Python if the IR cannot do it."""
        if expression in self.definitions:
            return self.definitions[expression]
        if expression.is_Symbol:
            return self._module.declare(expression)
        symbol = self._module.fresh_symbol()
        self._evaluate(expression, int, f"int({symbol})")
        return symbol

    def _evaluate(self, expression: sympy.Basic, kind: type, result_type: str) -> str:
        symbols = sorted(expression.free_symbols, key=str)
        operands = [self.constant(s) if s.is_integer else self.floats[s] for s in symbols]
        formula = self._module.add_object(
            Formula.of(expression, symbols, kind, self.in_backward and kind is float)
        )
        return self.add(result_type, f"python.{formula}({', '.join(operands)})")
