"""Writes one FX graph as an IR function."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._torch.importer import calls, operators
from hotpass._torch.importer.expressions import ExpressionWriter, Formula
from hotpass._torch.importer.literals import DTYPES, device_name, literal, quote
from hotpass._torch.importer.marks import context_marks
from hotpass._torch.importer.module import Module

_SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)
_NUMBERS = (int, float, *_SYMBOLIC)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def write_function(module: Module, name: str, graph: Graph, returns: int | None) -> str:
    """The text of `graph`. In a joint graph, the outputs after `returns` are gradients."""
    return _FunctionWriter(module).write(name, graph, returns)


class _FunctionWriter:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._expressions = ExpressionWriter(self._name_of)
        self._body: list[str] = []
        self._ids = itertools.count()
        # The name of each node's result, or of its results, nested as they are in torch.
        self._values: dict[Node, Any] = {}
        self._floats: dict[sympy.Basic, str] = {}
        self._bound: set[sympy.Basic] = set()
        # Offsets count from the start of a parameter. For each one that starts inside its
        # storage, and each view of it, by the id of the example value: where, in bytes.
        self._origins: dict[int, Any] = {}

    def write(self, name: str, graph: Graph, returns: int | None) -> str:
        parameters: list[str] = []
        tangents: list[str] = []
        for node in graph.nodes:
            if node.op == "placeholder":
                (tangents if is_tangent(node) else parameters).append(self._parameter(node))
            elif node.op == "call_function":
                self._call(node)
            elif node.op == "get_attr":
                self._constant(node)
            elif node.op != "output":
                raise NotImplementedError(f"cannot import the node {node.format_node()}")

        outputs = [self._argument(output) for output in calls.leaves(graph.output_node().args[0])]
        header = f"func @{name}({', '.join(parameters)})"
        footer = f"return ({', '.join(outputs[:returns])})"
        if returns is not None:
            header += f" tangents({', '.join(tangents)})"
            footer += f" gradients ({', '.join(outputs[returns:])})"
        return "\n  ".join([f"{header} {{", *self._body, footer]) + "\n}\n"

    # Nodes

    def _parameter(self, node: Node) -> str:
        value = node.meta.get("val")
        name = self._values[node] = f"%{node.name}"
        if value is None or "token" in node.name:
            return f"{name}: object"
        if _is_plain_tensor(value):
            offset = value.storage_offset()
            if not isinstance(offset, int) or offset:
                self._origins[id(value)] = _expression(offset) * value.itemsize
        elif isinstance(value, torch.SymFloat):
            self._floats[_expression(value)] = name
        self._bound.update(_lone_symbols(value))
        return f"{name}: {self._type(value)}"

    def _constant(self, node: Node) -> None:
        value = calls.attribute(node)
        if isinstance(value, GraphModule):
            return  # the call that runs it holds it
        self._values[node] = entry = f"object({self._module.add_object(value)})"
        if isinstance(value, torch.Tensor):
            self._values[node] = self._emit(self._type(value), f"held({entry})")

    def _call(self, node: Node) -> None:
        target, value = node.target, node.meta.get("val")
        if target is operator.getitem and node.args[0] in self._values:
            source: Any = node.args[0]
            self._values[node] = self._values[source][node.args[1]]
            if self._origins:
                self._origins[id(value)] = self._origins.get(
                    id(source.meta["val"][node.args[1]]), 0
                )
        elif target is torch.ops.aten._assert_scalar.default:
            condition: Any = node.args[0]
            holds = condition.meta["val"] if isinstance(condition, Node) else condition
            self._check(self._integer(holds), str(node.args[1]), node)
        elif target is torch.ops.higher_order.with_effects:
            results = value[1] if len(value) == 2 else value[1:]  # type: ignore[arg-type, index]
            names = self._operator(node, node.args[1], node.args[2:], results, "effect")
            self._values[node] = ["none", *([names] if len(value) == 2 else names)]  # type: ignore[arg-type]
        elif target is operators.CALL_FORWARD:
            self._call_forward(node, *node.args)
        elif target is operators.CALL_BACKWARD:
            self._call_backward(node, *node.args)
        elif not _is_erased(target, value):
            self._values[node] = self._operator(node, target, node.args, value)

    def _operator(self, node: Node, target: Any, args: Any, value: Any, *extra: str) -> Any:
        """Writes a call that yields `value`, and returns the names of its results."""
        if isinstance(target, OpOverload):
            op = operators.describe(target)
            callee, operands, marks = op.name, op.bind(args, node.kwargs), op.marks
            has_results = bool(target._schema.returns)
            if self._origins and operands and isinstance(operands[0], Node):
                self._follow_origin(node, operands, value, "aliases" in marks)
        else:
            call = calls.python_call(target, args, node.kwargs)
            callee = f"python.{self._module.add_object(call.function)}"
            operands, marks, has_results = call.operands, call.marks, True
            for index, new in zip(
                call.written[::-1], list(calls.leaves(value))[::-1], strict=False
            ):
                self._origins[id(new)] = self._origin(operands[index])
        text = self._text(node, callee, operands, (*marks, *extra))
        if not has_results:
            self._body.append(text)
            return "none"
        return self._define(node, value, text)

    def _call_forward(self, node: Node, name: Any, tensors: Any, sizes: Any) -> None:
        *outputs, _ = node.meta["val"]
        text = self._text(node, "call_forward", [name, *tensors, *sizes])
        self._values[node] = self._define(node, [*outputs, object()], text)

    def _call_backward(
        self, node: Node, name: Any, token: Any, tangents: Any, present: Any
    ) -> None:
        returned = iter(node.meta["val"])
        gradients = [next(returned) if is_present else None for is_present in present]
        text = self._text(node, "call_backward", [name, token, *tangents])
        self._values[node] = list(itertools.compress(self._define(node, gradients, text), present))

    def _text(self, node: Node, callee: str, operands: Any, marks: Iterable[str] = ()) -> str:
        call = f"{callee}({', '.join(map(self._argument, operands))})"
        return " ".join([call, *dict.fromkeys(marks), *context_marks(node)])

    def _define(self, node: Node, value: Any, text: str) -> Any:
        """Writes `text` with a name and a type for each result in `value`."""
        results: list[str] = []
        assumed: list[tuple[str, Any]] = []

        def name_results(result: Any) -> Any:
            if isinstance(result, dict):
                return {key: name_results(item) for key, item in result.items()}
            if isinstance(result, (tuple, list)):
                return [name_results(item) for item in result]
            name = f"%{node.name}" if result is value else f"%{node.name}_r{len(results)}"
            results.append(f"{name}: {self._result_type(node, name, result, assumed)}")
            return "none" if result is None else name

        names = name_results(value)
        self._body.append(f"{', '.join(results)} = {text}" if results else text)
        for actual, expected in assumed:
            self._check_assumption(actual, expected, node)
        if node.meta.get("unbacked_bindings") and _is_plain_tensor(value):
            self._bind_offset(names, _expression(value.storage_offset()))
        return names

    # Storage offsets

    def _origin(self, node: Node) -> Any:
        return self._origins.get(id(node.meta.get("val")), 0)

    def _follow_origin(self, node: Node, operands: list[Any], value: Any, aliases: bool) -> None:
        """Passes the first operand's origin on to its views, and to copies of its storage."""
        origin = self._origin(operands[0])
        if origin == 0:
            return
        for result in filter(_is_plain_tensor, calls.leaves(value)):
            if aliases or _expression(result.storage_offset()) != 0:
                self._origins[id(result)] = origin
        if node.target in operators.TAKE_OFFSET_LAST and operands[-1] is not None:
            offset = operands[-1].meta["val"] if isinstance(operands[-1], Node) else operands[-1]
            operands[-1] = _relative(offset, origin, value)

    # Sizes that depend on data

    def _result_type(self, node: Node, name: str, value: Any, assumed: list[Any]) -> str:
        """The type of a result. Adds to `assumed` what torch takes for granted about it."""
        if isinstance(value, torch.SymFloat):
            self._floats.setdefault(value.node.expr, name)
        elif isinstance(value, (torch.SymInt, torch.SymBool)):
            symbol = _truth_symbol(value) if isinstance(value, torch.SymBool) else value.node.expr
            if symbol is not None and symbol.is_Symbol and symbol not in self._bound:
                self._bound.add(symbol)
                return f"int({self._module.declare(symbol)})"
            fresh = self._module.fresh_symbol()
            assumed.append((fresh, value))
            return f"int({fresh})"
        elif node.meta.get("unbacked_bindings") and _is_plain_tensor(value):
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt) and has_free_unbacked_symbols(size.node._expr):
                    if size.node.expr.is_Symbol and size.node.expr not in self._bound:
                        self._bound.add(size.node.expr)
                        self._module.declare(size.node.expr, is_size=True)
                    else:
                        assumed.append((f"aten.size.int({name}, {axis})", size))
        return self._type(value)

    def _bind_offset(self, name: str, offset: Any) -> None:
        """A view that starts at a place read from data has a new symbol for its offset."""
        if offset.is_Symbol and has_free_unbacked_symbols(offset) and offset not in self._bound:
            self._bound.add(offset)
            symbol = self._module.declare(offset)
            self._emit(f"int({symbol})", f"aten.storage_offset.default({name}) effect")

    def _check_assumption(self, actual: str, expected: Any, node: Node) -> None:
        """Checks a size that torch has replaced by one that the program asserts to be equal."""
        if actual.startswith("aten."):
            symbol = self._module.fresh_symbol()
            self._emit(f"int({symbol})", actual)
            actual = symbol
        other = self._integer(expected)
        equal = f"min(nonneg({actual} - {other}), nonneg({other} - {actual}))"
        self._check(equal, "a size that depends on data is not what the program requires", node)

    def _check(self, condition: str, message: str, node: Node) -> None:
        self._body.append(
            " ".join([f"check(({condition}), {quote(message)})", *context_marks(node)])
        )

    # Types and arguments

    def _type(self, value: Any) -> str:
        if _is_plain_tensor(value):
            offset = value.storage_offset()
            if (origin := self._origins.get(id(value), 0)) != 0:
                offset = _relative(offset, origin, value)
            start = self._integer(offset)
            return (
                f"{DTYPES[value.dtype]}[{self._integers(value.shape)}]"
                f"{{{self._integers(value.stride())}}}"
                f"{'' if start == '0' else f'+({start})'}@{device_name(value.device)}"
            )
        if isinstance(value, (float, torch.SymFloat)):
            return "float"
        if isinstance(value, (int, torch.SymInt, torch.SymBool)):
            return f"int({self._integer(value)})"
        return "none" if value is None else "object"

    def _argument(self, value: Any) -> str:
        if isinstance(value, Node):
            result = value.meta.get("val")
            if not isinstance(result, _NUMBERS):
                return _nested(self._values[value])
            value = result
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._argument, value))}]"
        if isinstance(value, (torch.SymInt, sympy.Expr)):
            expression = _expression(value)
            return str(expression) if expression.is_Integer else f"({self._integer(value)})"
        if isinstance(value, torch.SymFloat):
            return self._float(value.node.expr)
        if isinstance(value, torch.SymBool):
            return self._evaluate(value.node.expr, bool, "object")
        return literal(value) or f"object({self._module.add_object(value)})"

    def _integers(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self._integer, values))

    def _integer(self, value: Any) -> str:
        if isinstance(value, int):
            return str(int(value))
        return self._expressions.write(_expression(value))

    def _float(self, expression: sympy.Basic) -> str:
        if expression.is_number:
            return repr(float(expression))
        if expression not in self._floats:
            self._floats[expression] = self._evaluate(expression, float, "float")
        return self._floats[expression]

    def _name_of(self, expression: sympy.Basic) -> str:
        """The symbol that stands for `expression`, computed in Python if the IR cannot do it."""
        if expression.is_Symbol:
            return self._module.declare(expression)
        symbol = self._module.fresh_symbol()
        self._evaluate(expression, int, f"int({symbol})")
        return symbol

    def _evaluate(self, expression: sympy.Basic, kind: type, result_type: str) -> str:
        symbols = sorted(expression.free_symbols, key=str)
        operands = [f"({self._name_of(s)})" if s.is_integer else self._floats[s] for s in symbols]
        formula = self._module.add_object(Formula.of(expression, symbols, kind))
        return self._emit(result_type, f"python.{formula}({', '.join(operands)})")

    def _emit(self, result_type: str, text: str) -> str:
        name = f"%_{next(self._ids)}"
        self._body.append(f"{name}: {result_type} = {text}")
        return name


def _is_erased(target: Any, value: Any) -> bool:
    """Whether a node only does arithmetic on sizes, which its users hold as expressions."""
    if isinstance(target, OpOverload):
        return target in operators.ERASED
    return isinstance(value, _NUMBERS) and not isinstance(target, torch._ops.OperatorBase)


def _is_plain_tensor(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in DTYPES
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda")
        and not (value.is_nested or value.is_neg())
    )


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, _SYMBOLIC) else sympy.sympify(value)


def _relative(offset: Any, origin: Any, tensor: torch.Tensor) -> Any:
    return sympy.expand(_expression(offset) - origin / sympy.Integer(tensor.itemsize))


def _truth_symbol(value: Any) -> Any:
    """Torch writes a condition that depends on data as `u == 1`. Returns that `u`, if any."""
    expression = value.node.expr
    return expression.lhs if isinstance(expression, sympy.Eq) and expression.rhs == 1 else None


def _lone_symbols(value: Any) -> list[sympy.Basic]:
    sizes: Sequence[Any] = [*value.shape, *value.stride()] if _is_plain_tensor(value) else [value]
    return [s.node.expr for s in sizes if isinstance(s, torch.SymInt) and s.node.expr.is_Symbol]


def _nested(names: Any) -> str:
    return names if isinstance(names, str) else f"[{', '.join(map(_nested, names))}]"
