"""Writes one FX graph as an IR function."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._ops import OperatorBase, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._compat.nodes import is_backward
from hotpass._lowering import claims
from hotpass._lowering.importer import calls, operators
from hotpass._lowering.importer.body import Body
from hotpass._lowering.importer.constants import written_number
from hotpass._lowering.importer.examples import (
    SYMBOLIC,
    has_tensor_type,
    is_ragged,
    lone_symbols,
    symbol_of,
)
from hotpass._lowering.importer.literals import quote
from hotpass._lowering.importer.marks import context_marks
from hotpass._lowering.importer.module import Module

_NUMBERS = (int, float, *SYMBOLIC)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def write_function(module: Module, name: str, graph: Graph, returns: int | None) -> str:
    """The text of `graph`. In a joint graph, the outputs after `returns` are gradients."""
    return _FunctionWriter(module).write(name, graph, returns)


class _FunctionWriter:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._body = Body(module)
        # The name of each node's result, or of its results, nested as they are in torch.
        self._names: dict[Node, Any] = {}
        self._bound: set[sympy.Symbol] = set()  # the symbols that have a value by now

    def write(self, name: str, graph: Graph, returns: int | None) -> str:
        parameters: list[str] = []
        tangents: list[str] = []
        for node in graph.nodes:
            self._body.in_backward = is_backward(node)
            if node.op == "placeholder":
                (tangents if is_tangent(node) else parameters).append(self._parameter(node))
            elif node.op == "call_function":
                self._call(node, node.target, node.args, node.meta.get("val"))
            elif node.op == "get_attr":
                self._attribute(node)
            elif node.op != "output":
                raise NotImplementedError(f"cannot import the node {node.format_node()}")

        outputs = [self._argument(output) for output in calls.leaves(graph.output_node().args[0])]
        header = f"func @{name}({', '.join(parameters)})"
        footer = f"return ({', '.join(outputs[:returns])})"
        if returns is not None:
            header += f" tangents({', '.join(tangents)})"
            footer += f" gradients ({', '.join(outputs[returns:])})"
        return "\n  ".join([f"{header} {{", *self._body.lines, footer]) + "\n}\n"

    def _parameter(self, node: Node) -> str:
        value = node.meta.get("val")
        name = self._names[node] = f"%{node.name}"
        if value is None or "token" in node.name or is_ragged(value):  # a token arrives as None
            return f"{name}: object"
        if has_tensor_type(value):
            self._body.offsets.add_parameter(value)
        elif isinstance(value, torch.SymFloat):
            self._body.floats[value.node.expr] = name
        if not is_tangent(node):  # which may have a size that forward has yet to find
            self._bound.update(lone_symbols(value))
        return f"{name}: {self._body.type_of(value)}"

    def _attribute(self, node: Node) -> None:
        value = calls.attribute(node)
        if (number := written_number(node, value)) is not None:
            self._names[node] = self._body.add(self._body.type_of(value), number)
        elif isinstance(value, torch.Tensor):
            held = f"held({self._body.constant(value)})"
            self._names[node] = self._body.add(self._body.type_of(value), held)
        elif not isinstance(value, GraphModule):  # which the call that runs it holds
            self._names[node] = self._body.constant(value)

    def _call(self, node: Node, target: Any, args: Any, value: Any) -> None:
        if target is operator.getitem and args[0] in self._names:
            self._names[node] = self._names[args[0]][args[1]]
            self._body.offsets.follow(node, list(args), aliases=True)
        elif target is torch.ops.aten._assert_scalar.default:
            condition = args[0].meta["val"] if isinstance(args[0], Node) else args[0]
            self._check(node, self._body.integer(condition), args[1])
        elif target is torch.ops.higher_order.with_effects:
            # The mark keeps effects in order, so the token that torch threads through is dropped.
            _, *results = value
            names = self._operator(node, args[1], args[2:], results, "effect")
            self._names[node] = ["none", *names]
        elif target is operators.CALL_FORWARD:
            name, tensors, sizes = args
            call = self._spell(node, "call_forward", [name, *tensors, *sizes])
            self._names[node] = self._define(node, [*value[:-1], object()], call)
        elif target is operators.CALL_BACKWARD:
            name, token, tangents, present = args
            returned = iter(value)
            gradients = [next(returned) if is_present else None for is_present in present]
            call = self._spell(node, "call_backward", [name, token, *tangents])
            names = self._define(node, gradients, call)
            self._names[node] = list(itertools.compress(names, present))
        elif not _is_arithmetic(target, value):
            marks = ["effect"] if "hotpass_effect" in node.meta else []
            self._names[node] = self._operator(node, target, args, value, *marks)

    def _operator(self, node: Node, target: Any, args: Any, value: Any, *marks: str) -> Any:
        """Writes a call that yields `value`, and returns the names of its results."""
        if isinstance(target, OpOverload):
            op = operators.describe(target)
            operands = [_with_index(x, value) for x in op.bind(args, node.kwargs)]
            self._body.offsets.follow(node, operands, aliases="aliases" in op.marks)
            callee, offers = self._offer(node, target, args, value)
            call = self._spell(node, callee, operands, (*op.marks, *marks, *offers))
            if not target._schema.returns:
                self._body.lines.append(call)
                return ["none"]
        else:
            blanks = calls.blank_arguments(node)
            python = calls.python_call(target, args, node.kwargs, blanks)
            self._body.offsets.follow_writes(node, [python.operands[i] for i in python.written])
            callee = f"python.{self._module.add_object(python.function)}"
            call = self._spell(node, callee, python.operands, (*python.marks, *marks))
            if blanks:
                filled = [blank.meta["val"] for blank in blanks.values()]
                names = self._define(node, [*value, *filled], call)
                self._names.update(zip(blanks.values(), names[len(value) :], strict=True))
                return names[: len(value)]
        return self._define(node, value, call)

    def _offer(self, node: Node, op: OpOverload, args: Any, value: Any) -> tuple[str, list[str]]:
        """The callee and the marks that put a call to the executors in their order."""
        if self._module.executors is None:
            return str(op), []
        built_in, asks_built_in, claim = claims.choose(
            self._module.executors, op, args, node.kwargs
        )
        if claim is None:
            is_off = built_in and not asks_built_in
            return str(op), [f'refused "the executor {built_in} is off"'] if is_off else []
        kernel = claims.ClaimedCall(claim, op, node, args, value)
        callee = f"python.{self._module.add_object(kernel)}"
        return (str(op), [f'else "{callee}"']) if asks_built_in else (callee, [f'from "{op}"'])

    def _define(self, node: Node, value: Any, call: str) -> Any:
        """Writes `call` with a name and a type for each result in `value`."""
        results: list[str] = []
        assumptions: list[tuple[str, int | None, Any]] = []

        def name_results(result: Any) -> Any:
            if isinstance(result, dict):
                return {key: name_results(item) for key, item in result.items()}
            if isinstance(result, (tuple, list)):
                return [name_results(item) for item in result]
            name = f"%{node.name}" if result is value else f"%{node.name}_r{len(results)}"
            results.append(f"{name}: {self._result_type(node, name, result, assumptions)}")
            return "none" if result is None else name

        names = name_results(value)
        self._body.lines.append(f"{', '.join(results)} = {call}" if results else call)
        for assumption in assumptions:
            self._check_assumption(node, *assumption)
        if node.meta.get("unbacked_bindings") and has_tensor_type(value):
            self._bind_offset(names, value.storage_offset())
        elif node.meta.get("unbacked_bindings") and isinstance(value, torch.Tensor):
            self._bind_sizes(names, value)
        return names

    def _result_type(self, node: Node, name: str, value: Any, assumptions: list[Any]) -> str:
        """The type of a result, which binds the symbols for what depends on data in it.

        Where the program asserts that such a number equals another, torch has put that other one
        in its place and dropped the assertion. Those go into `assumptions`, to be checked.
        """
        if isinstance(value, torch.SymFloat):
            self._body.floats.setdefault(value.node.expr, name)
        elif isinstance(value, (torch.SymInt, torch.SymBool)):
            symbol = self._bind(value, is_size=False)
            if symbol is None:
                symbol = self._module.fresh_symbol()
                assumptions.append((symbol, None, value))
            return f"int({symbol})"
        elif node.meta.get("unbacked_bindings") and has_tensor_type(value):
            for axis, size in enumerate(value.shape):
                from_data = not isinstance(size, int) and has_free_unbacked_symbols(size.node._expr)
                if from_data and self._bind(size, is_size=True) is None:
                    assumptions.append((name, axis, size))
        return self._body.type_of(value)

    def _bind(self, number: Any, *, is_size: bool) -> str | None:
        """The name of `number`, if it is a symbol that has had no value so far."""
        symbol = symbol_of(number)
        if symbol is None or symbol in self._bound:
            return None
        self._bound.add(symbol)
        return self._module.declare(symbol, is_size=is_size)

    def _bind_sizes(self, name: str, value: Any) -> None:
        """The type `object` has no sizes to bind a symbol by."""
        for axis, size in enumerate(value.shape):
            if has_free_unbacked_symbols(size) and (symbol := self._bind(size, is_size=True)):
                self._body.add(f"int({symbol})", f"aten.size.int({name}, {axis})")

    def _bind_offset(self, name: str, offset: Any) -> None:
        """A view that starts at a place read from data has a new symbol for its offset."""
        if has_free_unbacked_symbols(offset) and (symbol := self._bind(offset, is_size=False)):
            self._body.add(f"int({symbol})", f"aten.storage_offset.default({name}) effect")

    def _check_assumption(self, node: Node, subject: str, axis: int | None, assumed: Any) -> None:
        """Checks a symbol, or the size of a tensor along `axis`."""
        actual, expected = subject, self._body.integer(assumed)
        if axis is not None:
            actual = self._module.fresh_symbol()
            self._body.add(f"int({actual})", f"aten.size.int({subject}, {axis})")
        equal = f"min(nonneg({actual} - {expected}), nonneg({expected} - {actual}))"
        self._check(node, equal, "a size that depends on data is not what the program requires")

    def _check(self, node: Node, condition: str, message: str) -> None:
        call = f"check(({condition}), {quote(message)})"
        self._body.lines.append(" ".join([call, *context_marks(node)]))

    def _spell(self, node: Node, callee: str, operands: Any, marks: Iterable[str] = ()) -> str:
        call = f"{callee}({', '.join(map(self._argument, operands))})"
        return " ".join([call, *dict.fromkeys(marks), *context_marks(node)])

    def _argument(self, value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._argument, value))}]"
        if not isinstance(value, Node):
            return self._body.constant(value)
        example = value.meta.get("val")
        if isinstance(example, _NUMBERS) and not is_ragged(example):
            return self._body.constant(example)
        return _nested(self._names[value])


def _with_index(operand: Any, result: Any) -> Any:
    """Plain "cuda" is the GPU that was current at the call, which a `with` block may change."""
    is_open = isinstance(operand, torch.device) and operand == torch.device("cuda")
    return result.device if is_open and getattr(result, "is_cuda", False) else operand


def _is_arithmetic(target: Any, value: Any) -> bool:
    """Whether a node only computes with sizes, which its users hold as expressions."""
    if isinstance(target, OperatorBase):
        return target in operators.ERASED
    return isinstance(value, _NUMBERS)


def _nested(names: Any) -> str:
    return names if isinstance(names, str) else f"[{', '.join(map(_nested, names))}]"
