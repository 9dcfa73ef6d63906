"""Keeps symbolic integers to Python's arithmetic, and makes a counter on a module symbolic.

The core computes in 64 bits and does not raise. So a guard keeps each result in range and each
divisor from zero, and where one does not hold the graph breaks and Python does the arithmetic.
"""

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.pgo import FrameStateSizeEntry, auto_dynamic, process_automatic_dynamic
from torch._dynamo.variables import ConstantVariable, SymNodeVariable
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, has_free_unbacked_symbols

from hotpass._capture.tracer.breaks import break_graph
from hotpass._compat.nodes import example

_LIMIT = 2**62
_SMALL = 2**32  # sizes do not grow from here to the limit
_TYPICAL = 2**20  # stands for a number that comes from data


def _with_in_place(*names: str) -> dict[object, Callable[[Any, Any], Any]]:
    return {getattr(operator, i + n): getattr(operator, n) for n in names for i in ("", "i")}


_GROWING = {**_with_in_place("add", "sub", "mul", "pow", "lshift"), pow: operator.pow}
_DIVIDING = _with_in_place("floordiv", "mod", "truediv")
_BITWISE = (operator.and_, operator.or_, operator.iand, operator.ior, *_with_in_place("xor"))
_ARITHMETIC = {*_GROWING, *_DIVIDING, *_BITWISE}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def create_proxy(
    original: Callable[..., Any],
    tracer: Any,
    kind: str,
    target: Any,
    args: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    """Sees each node before it is made."""
    if kind == "call_function" and len(args) == 2 and target in _ARITHMETIC:
        left, right = map(_number, args)
        if target in _DIVIDING and isinstance(left, _NUMBERS) and _is_integer(right):
            _check_divisor(right)
        if _is_integer(left) and _is_integer(right):
            _check_range(tracer.output_graph, _GROWING.get(target), left, right)
    return original(tracer, kind, target, args, *rest, **named)


def _number(argument: Any) -> Any:
    return example(argument.node) if isinstance(argument, Proxy) else argument


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt))


def _check_divisor(divisor: Any) -> None:
    if has_free_unbacked_symbols(divisor):
        torch._check(divisor != 0, lambda: "division by zero")
    elif divisor == 0:  # which makes a guard, unless it is known
        break_graph("A division by zero", "Python has to raise it.")


def _check_range(output: Any, growing: Callable[..., Any] | None, left: Any, right: Any) -> None:
    now = (_estimate(left), _estimate(right))
    is_power = growing in (operator.pow, operator.lshift)
    result = _LIMIT if is_power and not 0 <= now[1] < 64 else growing(*now) if growing else 0
    shifts_by_symbol = growing is operator.lshift and not isinstance(right, int)
    if shifts_by_symbol or max(map(abs, (*now, result))) >= _LIMIT:
        break_graph("An integer that may need more than 64 bits", "Python has to compute with it.")
    if growing is None or has_free_unbacked_symbols([left, right]):
        return
    symbols = {s for x in (left, right) if not isinstance(x, int) for s in x.node.expr.free_symbols}
    if is_power or abs(result) >= _SMALL or symbols & _arguments(output):
        _guard_range(growing(left, right))


def _estimate(value: Any) -> int:
    if isinstance(value, int):
        return value
    if value.node.hint is not None:
        return int(value.node.hint)
    expression = value.node.expr
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Integer(_TYPICAL))))


def _guard_range(value: Any) -> None:
    bool(value < _LIMIT)
    bool(value > -_LIMIT)


def _arguments(output: Any) -> set[sympy.Symbol]:
    """The symbols that stand for Python's integers. Unlike sizes, they may be of any magnitude."""
    symbols: set[sympy.Symbol] = vars(output).setdefault("hotpass_integers", set())
    return symbols


def wrap_integer(
    original: Callable[..., Any], builder: Any, value: int, *args: Any, **kwargs: Any
) -> Any:
    """Takes an integer that Dynamo may make an input of the graph."""
    if abs(value) >= _LIMIT:
        install_guard(builder.source.make_guard(GuardBuilder.CONSTANT_MATCH))
        return ConstantVariable.create(value, source=builder.source)
    variable = original(builder, value, *args, **kwargs)
    if isinstance(variable, SymNodeVariable) and not has_free_unbacked_symbols(variable.sym_num):
        _arguments(builder.tx.output).update(variable.sym_num.node.expr.free_symbols)
        _guard_range(variable.sym_num)
    return variable


def wrap_value(original: Callable[..., Any], builder: Any, value: object) -> Any:
    """Dynamo fixes each integer on a module. One that has changed on the same module is an input.

    Modules that only differ from each other in it, as in a width, still get a graph each.
    """
    if (
        type(value) is int
        and config.automatic_dynamic_shapes
        and builder.source.guard_source.is_unspecialized_nn_module()
        and _is_counter(builder.tx, builder.source, value)
    ):
        return builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    return original(builder, value)


def _is_counter(tx: Any, source: Any, value: int) -> bool:
    output = tx.output
    try:
        holder = eval(source.base.name, {"L": output.local_scope, "G": output.global_scope})
    except Exception:  # a kind of source that only guards can evaluate
        return False
    name = f"{source.name} of {id(holder)}"
    seen = process_automatic_dynamic(tx, name, FrameStateSizeEntry.make_scalar(value))
    # The same attribute of later layers counts too. Layer reuse may have hidden it so far.
    counters = vars(output).setdefault("hotpass_counters", set())
    kind = (type(holder), getattr(source, "member", name))
    if seen.scalar is auto_dynamic:
        counters.add(kind)
    return kind in counters
