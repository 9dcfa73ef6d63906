"""Makes inputs of the floats in which layers differ, such as a rate of stochastic depth.

Dynamo wraps a float attribute lazily, and guards on its value as soon as anything looks at it. The
uses listed here get the value without that look, and are recorded:

    if self.rate:                    a condition, which another layer's rate must meet too
        keep = 1 - self.rate         a formula, whose result is lazy in turn
        mask.bernoulli_(keep)        an input of the layer graph

Any other use makes Dynamo guard on the float. It is then one of the layer guards, and layers that
differ in it are traced apart.
"""

import dis
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker
from torch._guards import Source
from torch.fx import Node

from hotpass._capture.layers.calls import LayerCall
from hotpass._capture.layers.layer_guards import reader_of
from hotpass._capture.layers.outline import nodes_after
from hotpass._compat.nodes import example

_LEAST_VALUES = 3  # among the layers of a stack; fewer are as well served by a trace for each

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "ADD": operator.add,
    "SUBTRACT": operator.sub,
    "MULTIPLY": operator.mul,
    "TRUE_DIVIDE": operator.truediv,
    "POWER": operator.pow,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}


def _is_probability(p: float) -> bool:
    return 0 <= p <= 1


def _is_proper_fraction(p: float) -> bool:
    return 0 < p < 1


# The operators that may take such a float second, each with the values that it treats all alike.
_OPERATORS: dict[str, Callable[[float], bool]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_"), math.isfinite),
    **dict.fromkeys(("bernoulli", "bernoulli_"), _is_probability),
    "dropout": _is_proper_fraction,
}
_FUNCTIONS = {getattr(torch, name): name for name in ("add", "sub", "mul", "div", "bernoulli")}
_FUNCTIONS[torch.nn.functional.dropout] = "dropout"


@dataclass(frozen=True)
class Formula:
    """A function of numbers, of other formulas, and of a layer's attributes by their sources."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def evaluate(self, attributes: Mapping[Source, float]) -> Any:
        return self.function(*(_value(operand, attributes) for operand in self.operands))

    def sources(self) -> Iterator[Source]:
        for operand in self.operands:
            if isinstance(operand, Formula):
                yield from operand.sources()
            elif isinstance(operand, Source):
                yield operand

    def pin(self) -> None:
        """Makes the trace depend on the exact values."""
        install_guard(*(s.make_guard(GuardBuilder.CONSTANT_MATCH) for s in self.sources()))


def _value(operand: Any, attributes: Mapping[Source, float]) -> Any:
    if isinstance(operand, Formula):
        return operand.evaluate(attributes)
    return attributes[operand] if isinstance(operand, Source) else operand


class _Unread(LazyCache):
    """The result of a formula, which pins it if Dynamo comes to look."""

    def __init__(self, formula: Formula, value: float) -> None:
        super().__init__(value, next(formula.sources()))
        self.formula = formula

    def realize(self) -> None:
        self.formula.pin()
        self.vt = ConstantVariable.create(self.value)


class VaryingFloats:
    """How one layer's trace has used the floats that differ among its siblings."""

    def __init__(self, call: LayerCall) -> None:
        self._call = call
        self._is_on = (
            torch._dynamo.config.assume_static_by_default
            and call.container.name not in call.learned("changing_floats")
        )
        self._readers: dict[Source, Callable[[Any], Any] | None] = {}  # None if it does not vary
        self._attributes: dict[Source, float] = {}
        self._conditions: list[tuple[Formula, Any]] = []
        self._uses: list[tuple[float, Formula]] = []  # each float is an object of its own

    @property
    def sources(self) -> list[Source]:
        return list(self._attributes)

    @property
    def constants(self) -> list[float]:
        """The very objects that the traced nodes have among their arguments."""
        return [constant for constant, _ in self._uses]

    def inputs_for(self, module: torch.nn.Module) -> list[float] | None:
        """What another layer has in place of `constants`, if it meets the conditions."""
        try:
            attributes = {s: read(module) for s, read in self._readers.items() if read}
            if any(type(value) is not float for value in attributes.values()):
                return None
            if all(formula.evaluate(attributes) == held for formula, held in self._conditions):
                return [formula.evaluate(attributes) for _, formula in self._uses]
        except Exception:  # it lacks the attribute, or would divide by zero
            pass
        return None

    def pin_unless_in(self, found: Iterable[float]) -> None:
        """Pins the constants that have gone where a layer graph cannot take them as inputs."""
        ids = set(map(id, found))
        for constant, formula in self._uses:
            if id(constant) not in ids:
                formula.pin()
        self._uses = [use for use in self._uses if id(use[0]) in ids]

    def guard(self, call: LayerCall) -> None:
        """Guards on one layer's own values. This must come after its layer guards are collected."""
        for source, read in self._readers.items():
            if read is not None:
                own = call.own(source, self._call)
                variable = VariableBuilder(call.tx, own)(read(call.module)).realize()
                if not isinstance(variable, ConstantVariable):  # Dynamo has seen it change
                    call.learned("changing_floats").add(call.container.name)
                    raise UnspecializeRestartAnalysis(restart_reason="a layer's float changes")

    def step(self, original: Callable[[Any], Any], tx: Any) -> Any:
        """Runs one instruction."""
        if tx.instruction_pointer is None or not any(map(self._formula, tx.stack[-2:])):
            return original(tx)
        instruction = tx.instructions[tx.instruction_pointer]
        name, top = instruction.opname, self._formula(tx.stack[-1])
        if name == "BINARY_OP":
            name = dis._nb_ops[instruction.arg][0]  # type: ignore[attr-defined]
        operation = name.removeprefix("NB_").removeprefix("BINARY_").removeprefix("INPLACE_")
        if name == "COMPARE_OP" and instruction.argval in _COMPARISONS:
            if formula := self._of_operands(_COMPARISONS[instruction.argval], tx):
                self._assume(formula)
        elif operation in _ARITHMETIC:
            return self._compute(_ARITHMETIC[operation], original, tx)
        elif top and _only_tests_truth(name, bool(top.evaluate(self._attributes))):
            tx.stack[-1] = ConstantVariable.create(self._assume(Formula(bool, (top,))))
        return original(tx)

    def call_method(self, name: str, tensor: Any, args: Any, kwargs: Any, run: Any) -> Any:
        """Traces `tensor.name(*args, **kwargs)` with `run`, which takes the arguments."""
        operands = [*args, *kwargs.values()]
        formula = self._formula(operands[0]) if name in _OPERATORS and operands else None
        if formula is None or list(kwargs)[: 1 - len(args[:1])] not in ([], ["p"], ["other"]):
            return run(args, kwargs)
        is_understood = len(operands) == 1
        if name == "dropout":  # in place, it is other operators
            inplace = args[2] if len(args) > 2 else kwargs.get("inplace")
            is_understood = inplace is None or _constant(inplace) is False
        in_range = Formula(_OPERATORS[name], (formula,))
        if not (
            is_understood and self._takes_input(tensor) and in_range.evaluate(self._attributes)
        ):
            return run(args, kwargs)
        self._assume(in_range)

        def given(constant: Any) -> Any:
            if args:
                return run([constant, *args[1:]], kwargs)
            return run(args, {**kwargs, next(iter(kwargs)): constant})

        return self._use(formula, given)

    def call_torch(self, function: Any, args: Any, kwargs: Any, run: Any) -> Any:
        name = next((name for known, name in _FUNCTIONS.items() if known is function), None)
        if name is None or not args:
            return run(args, kwargs)
        return self.call_method(
            name, args[0], args[1:], kwargs, lambda rest, named: run([args[0], *rest], named)
        )

    def _compute(self, function: Callable[..., Any], original: Any, tx: Any) -> Any:
        if formula := self._of_operands(function, tx):
            self._assume(Formula(type, (formula,)))
            result = original(tx)
            tx.stack[-1] = LazyVariableTracker(_Unread(formula, formula.evaluate(self._attributes)))
            return result
        side = -1 if self._formula(tx.stack[-1]) else -2
        formula = self._formula(tx.stack[side])
        if not formula or function is operator.pow or not self._takes_input(tx.stack[-3 - side]):
            return original(tx)

        def given(constant: Any) -> Any:
            tx.stack[side] = constant
            return original(tx)

        return self._use(formula, given)

    def _of_operands(self, function: Callable[..., Any], tx: Any) -> Formula | None:
        """The formula of a binary instruction on numbers, whose operands become constants."""
        operands = tuple(self._formula(value) or _constant(value) for value in tx.stack[-2:])
        if not all(type(operand) in (Formula, int, float) for operand in operands):
            return None
        formula = Formula(function, operands)
        try:
            if type(formula.evaluate(self._attributes)) not in (float, bool):
                return None
        except ArithmeticError:
            return None
        tx.stack[-2:] = [ConstantVariable.create(_value(x, self._attributes)) for x in operands]
        return formula

    def _assume(self, condition: Formula) -> Any:
        outcome = condition.evaluate(self._attributes)
        self._conditions.append((condition, outcome))
        return outcome

    def _use(self, formula: Formula, run: Callable[[Any], Any]) -> Any:
        """Gives the value to `run`, which must do nothing with it but add one node."""
        constant = float.fromhex(formula.evaluate(self._attributes).hex())
        last = self._call.tx.output.graph._root.prev
        try:
            return run(ConstantVariable.create(constant))
        finally:
            nodes = nodes_after(last)
            if len(nodes) == 1 and _has_argument(nodes[0], constant):
                self._uses.append((constant, formula))
            else:
                formula.pin()

    def _takes_input(self, tensor: Any) -> bool:
        """Whether no Python code, and no constant folding, sees the other operand of `tensor`."""
        if not tensor.is_realized() and not issubclass(tensor.peek_type(), torch.Tensor):
            return False
        tensor = tensor.realize()
        return (
            type(tensor) is TensorVariable
            and getattr(example(tensor.proxy.node), "constant", ...) is None
            and tensor.dtype.is_floating_point
            and not self._call.tx.symbolic_torch_function_state.mode_stack
        )

    def _formula(self, variable: Any) -> Formula | None:
        if not issubclass(type(variable), LazyVariableTracker) or variable.is_realized():
            return None
        if isinstance(variable._cache, _Unread):
            formula = variable._cache.formula
            return formula if self._attributes.keys() >= set(formula.sources()) else None
        source = vars(variable._cache).get("source")
        if not self._is_on or source is None or variable.peek_type() is not float:
            return None
        if source not in self._readers:
            self._readers[source] = self._reader_if_varying(source)
            if self._readers[source] is not None:
                self._attributes[source] = variable.peek_value()
        return Formula(float, (source,)) if source in self._attributes else None

    def _reader_if_varying(self, source: Source) -> Callable[[Any], Any] | None:
        call = self._call
        if not source.name.startswith(f"{call.source.name}."):
            return None
        read = reader_of(source, call.module, call.source)
        values = {value for value in map(read, call.siblings) if type(value) is float}
        return read if len(values) >= _LEAST_VALUES else None


def _only_tests_truth(opname: str, truth: bool) -> bool:
    if opname.endswith("_OR_POP"):  # if it jumps, the value stays on the stack
        return opname == f"JUMP_IF_{str(not truth).upper()}_OR_POP"
    return opname in ("TO_BOOL", "UNARY_NOT") or opname.endswith(("_IF_TRUE", "_IF_FALSE"))


def _constant(variable: Any) -> Any:
    """Its value if it is a number, which Dynamo then guards on."""
    if not variable.is_realized() and variable.peek_type() not in (bool, int, float):
        return None
    variable = variable.realize()
    return variable.value if isinstance(variable, ConstantVariable) else None


def _has_argument(node: Node, constant: float) -> bool:
    arguments: Sequence[Any] = (*node.args, *node.kwargs.values())
    return any(argument is constant for argument in arguments)
