"""A model's later calls in one step, which share the graph and the IR function of its first."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from hotpass._lowering.core import shape_env
from hotpass._lowering.layer_functions import Function, caller_of
from hotpass._lowering.layer_graph import LayerGraph, TensorSpec, spec_of
from hotpass._step.host import Untraceable


class NotRepeatable(Untraceable):
    """Each call has to be traced after all."""


class Sizes:
    """What a later call has for each symbol in the first call's arguments."""

    def __init__(self, specs: list[Any], symbols: dict[sympy.Symbol, Any]) -> None:
        self._specs, self._symbols = specs, symbols

    @staticmethod
    def as_given(values: Sequence[Any]) -> "Sizes":
        return Sizes([spec_of(value) or value for value in values], {})

    def match(self, values: Sequence[Any]) -> "Sizes | None":
        """None unless these arguments are the first ones with other symbols."""
        symbols: dict[sympy.Symbol, Any] = {}
        pairs: list[tuple[Any, Any]] = []
        for own, other in zip(self._specs, Sizes.as_given(values)._specs, strict=True):
            if isinstance(own, TensorSpec) and isinstance(other, TensorSpec):
                if _kind(own) != _kind(other) or own.subclass or other.subclass:
                    return None
                pairs += zip(own.sizes + own.strides, other.sizes + other.strides, strict=True)
            elif isinstance(own, torch.SymInt) and isinstance(other, torch.SymInt):
                pairs.append((own, other))
            else:
                return None
        # The first call may have found two of its symbols equal, so take them as they were made.
        for own, other in pairs:
            if isinstance(own, torch.SymInt) and _expression(own).is_Symbol:
                symbols.setdefault(_expression(own), _expression(other))
        if not all(_expression(a).xreplace(symbols) == _expression(b) for a, b in pairs):
            return None
        return Sizes(self._specs, {key: value for key, value in symbols.items() if key != value})

    def take_over_guards(self) -> bool:
        """Requires of this call's sizes what is required of the first's, if they allow that."""
        shapes = shape_env()
        conditions = [
            guard.expr.xreplace(self._symbols)
            for guard in shapes.guards
            if guard.expr.free_symbols & self._symbols.keys()
        ]
        if any(c.xreplace(shapes.backed_var_to_val) != sympy.true for c in conditions):
            return False
        for condition in conditions:
            shapes.evaluate_expr(condition)
        return True

    @property
    def differ(self) -> bool:
        return bool(self._symbols)

    def changes(self, value: Any) -> bool:
        return bool(free_symbols(value) & self._symbols.keys())

    def of(self, value: Any) -> Any:
        """A size or a `TensorSpec` of the first call, in this one."""
        if isinstance(value, TensorSpec):
            sizes, strides = (tuple(map(self.of, x)) for x in (value.sizes, value.strides))
            return dataclasses.replace(value, sizes=sizes, strides=strides)
        if not isinstance(value, torch.SymInt) or not self.changes(value):
            return value
        shapes, expression = shape_env(), value.node.expr.xreplace(self._symbols)
        hint = int(expression.xreplace(shapes.backed_var_to_val))
        return shapes.create_symintnode(expression, hint=hint)


def _kind(spec: TensorSpec) -> Any:
    return len(spec.sizes), spec.dtype, spec.device, spec.requires_grad


def _expression(size: Any) -> Any:
    return size.node._expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class RepeatedCall:
    """The callee of the node for a later call."""

    __name__ = "repeated_call"

    def __init__(self, first: LayerGraph, sizes: Sizes) -> None:
        self.first, self.sizes = first, sizes
        self._own = copy.copy(first)
        self._own.inputs = list(map(sizes.of, first.inputs))
        self._own.outputs = list(map(sizes.of, first.outputs))

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        return self._own(*args)

    def calling(self, function: Function, name: str) -> Callable[..., Sequence[torch.Tensor]]:
        """What AOTAutograd is to see in place of this call."""
        of = self.sizes.of
        own = dataclasses.replace(
            function,
            name=name,
            outputs=list(map(of, function.outputs)),
            tangents={k: of(spec) for k, spec in function.tangents.items()},
            gradients=list(map(of, function.gradients)),
        )
        caller = caller_of(self._own, own)

        def call_model(*args: Any) -> Sequence[torch.Tensor]:
            return caller(*args)

        return call_model
