"""Lets layers differ in an integer argument that they only pass on, such as their index.

The argument is hidden in a lazy variable. If anything does look at it, it becomes an ordinary
constant again, and layers that differ in it are traced apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker


class _Hidden(LazyCache):
    def realize(self) -> None:
        self.vt = ConstantVariable.create(self._number)

    @property
    def value(self) -> Any:
        """Dynamo may peek at a lazy variable, as for the key of a dict. That counts as a look."""
        if self.vt is None:
            self.realize()
        return self._number

    @value.setter
    def value(self, number: Any) -> None:
        self._number = number


class _HiddenVariable(LazyVariableTracker):
    def peek_type(self) -> type:
        return int


def is_hidden(value: Any) -> bool:
    return not value.is_realized() and isinstance(value._cache, _Hidden)


def hide(
    layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call, with its integers hidden."""

    def hidden(value: Any) -> Any:
        is_integer = issubclass(type(value), ConstantVariable) and type(value.value) is int
        return _HiddenVariable(_Hidden(value.value, layer.source)) if is_integer else value

    return list(map(hidden, args)), {name: hidden(value) for name, value in kwargs.items()}


def reveal(arguments: Sequence[Any], traced: Sequence[Any]) -> None:
    """Shows those of a call's integers that a traced call has looked at."""
    for own, other in zip(arguments, traced, strict=False):
        if is_hidden(own) and not is_hidden(other):
            own.realize()
