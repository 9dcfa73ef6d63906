"""Writes one FX graph as an IR function."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._ops import OperatorBase, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from hotpass._compat.nodes import is_backward
from hotpass._lowering import claims, eager_rng
from hotpass._lowering.importer import calls, loops, operators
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
        self._marks: set[str] = set()  # that any of its calls has

    def write(self, name: str, graph: Graph, returns: int | None) -> str:
        parameters: list[str] = []
        tangents: list[str] = []
        for node in graph.nodes:
            if node.op == "placeholder":
                (tangents if is_tangent(node) else parameters).append(self._parameter(node))
            else:
                self._statement(node)

        outputs = [self._argument(output) for output in calls.leaves(graph.output_node().args[0])]
        header = f"func @{name}({', '.join(parameters)})"
        footer = f"return ({', '.join(outputs[:returns])})"
        if returns is not None:
            header += f" tangents({', '.join(tangents)})"
            footer += f" gradients ({', '.join(outputs[returns:])})"
        return "\n  ".join([f"{header} {{", *self._body.lines, footer]) + "\n}\n"

    def write_region(self, graph: Graph, symbols: list[sympy.Symbol]) -> str:
        """`symbols` become its last parameters."""
        parameters = [self._parameter(node) for node in graph.find_nodes(op="placeholder")]
        parameters += (f"%_{symbol}: int({self._body.integer(symbol)})" for symbol in symbols)
        self._bound.update(symbols)
        for node in graph.nodes:
            if node.op != "placeholder":
                self._statement(node)
        outputs = ", ".join(map(self._loop_argument, calls.leaves(graph.output_node().args[0])))
        lines = [f"region({', '.join(parameters)}) {{", *self._body.lines, f"return ({outputs})"]
        return "\n    ".join(lines) + "\n  }"

    def _statement(self, node: Node) -> None:
        self._body.in_backward = is_backward(node)
        if node.op == "call_function":
            self._call(node, node.target, node.args, node.meta.get("val"))
        elif node.op == "get_attr":
            self._attribute(node)
        elif node.op != "output":
            raise NotImplementedError(f"cannot import the node {node.format_node()}")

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
        elif (loop := loops.find_loop(node)) is not None:
            self._names[node] = self._loop(node, loop, value)
        elif (combiner := loops.find_combiner(node)) is not None:
            self._names[node] = self._scan(node, combiner, value)
        elif not _is_arithmetic(target, value):
            marks = ["effect"] if "hotpass_effect" in node.meta else []
            self._names[node] = self._operator(node, target, args, value, *marks)

    def _operator(self, node: Node, target: Any, args: Any, value: Any, *marks: str) -> Any:
        """Writes a call that yields `value`, and returns the names of its results."""
        if isinstance(target, OpOverload):
            op = operators.describe(target)
            operands = [_with_index(x, value) for x in op.bind(args, node.kwargs)]
            self._body.offsets.follow(node, operands, aliases="aliases" in op.marks)
            if target is torch.ops.aten.select.int and node.meta.get("unbacked_bindings"):
                self._define_offset(value, *operands)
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

    def _scan(self, node: Node, combiner: Graph, value: Any) -> Any:
        """Torch runs it if the core has no elementwise rule for an operator of the combiner."""
        python = calls.python_call(node.target, node.args, node.kwargs, ())
        region = _FunctionWriter(self._module).write_region(combiner, [])
        arguments = ", ".join([*map(self._argument, python.operands), region])
        marks = [f'else "python.{self._module.add_object(python.function)}"', *context_marks(node)]
        call = f"hotpass.associative_scan.default({arguments}) {' '.join(marks)}"
        return self._define(node, value, call)

    def _loop(self, node: Node, loop: loops.Loop, value: Any) -> list[str]:
        symbols = sorted(set().union(*map(loops.outer_symbols, loop.regions)), key=str)
        regions, marks = ["none"], set()
        for graph in loop.regions:
            eager_rng.rewrite_draws(graph)  # a replay of the graph's own masks would miss these
            writer = _FunctionWriter(self._module)
            regions.append(writer.write_region(graph, symbols))
            marks |= writer._marks & {"random", "effect"}
        self._marks |= marks

        parameters = loops.parameters_of(loop.body)
        carried, slices = len(loop.carried), len(loop.sliced)
        others = list(map(self._laid_out, [*loop.sliced, *loop.captured], parameters[carried:]))
        lists = (
            map(self._loop_argument, loop.carried),
            others[:slices],
            [*others[slices:], *map(self._body.constant, symbols)],
        )
        count = self._body.constant(loop.sliced[0].meta["val"].size(0)) if slices else "none"
        arguments = [count, *regions[-2:], *(f"[{', '.join(items)}]" for items in lists)]
        call = f"runtime.loop({', '.join(arguments)}, {self._body.constant(loop.has_history)})"

        examples = [*(parameters[:carried] if loop.has_history else ()), *value]
        names, results = [f"%{node.name}_r{k}" for k in range(len(examples))], []
        for name, example in zip(names, examples, strict=True):
            for number in example.shape[:1] if has_tensor_type(example) else [example]:
                if isinstance(number, torch.SymInt):  # it may depend on the trip count
                    self._bind(number, is_size=number is not example)
            results.append(f"{name}: {self._body.type_of(example)}")
        line = [", ".join(results), "=", call, *sorted(marks), *context_marks(node)]
        self._body.lines.append(" ".join(line))
        return ["none" if x is None else name for name, x in zip(names, examples, strict=True)][
            -len(value) :
        ]

    def _laid_out(self, operand: Any, parameter: Any) -> str:
        """An operand with the strides that a region expects of it, or of each slice of it."""
        name = self._loop_argument(operand)
        if not has_tensor_type(parameter):
            return name
        example, strides = operand.meta["val"], parameter.stride()
        if example.ndim > parameter.ndim:
            is_right = statically_known_true(sym_eq(example.stride()[1:], strides))
            strides = (example.stride(0) if is_right else parameter.numel(), *strides)
        wanted = self._body.tensor_type(example, strides)
        if wanted == self._body.tensor_type(example, example.stride()):
            return name
        clone = f"aten.clone.default({name}, format(preserve))"
        return self._body.add(wanted, clone + " backward" * self._body.in_backward)

    def _loop_argument(self, value: Any) -> str:
        """A loop takes a condition as an integer, which needs no Python to work out."""
        example = value.meta.get("val") if isinstance(value, Node) else value
        if isinstance(example, (bool, torch.SymBool)):
            return f"({self._body.integer(example)})"
        return self._argument(value)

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

    def _define_offset(self, view: Any, source: Node, axis: int, index: Node) -> None:
        """Torch has a new symbol for the offset of `select` by an index of unknown sign."""
        offset, whole = view.storage_offset(), source.meta["val"]
        symbol = symbol_of(offset) if isinstance(offset, torch.SymInt) else None
        if symbol is None or symbol in self._bound or not has_tensor_type(view):
            return
        numbers = whole.storage_offset(), whole.stride(axis), whole.size(axis), index.meta["val"]
        start, stride, size, at = (f"({self._body.integer(number)})" for number in numbers)
        self._body.definitions[symbol] = (
            f"({start} + {stride} * ({at} + {size} * nonneg(-{at} - 1)))"
        )
        self._bound.add(symbol)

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
        marks = dict.fromkeys(marks)
        self._marks.update(marks)
        return " ".join([call, *marks, *context_marks(node)])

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
