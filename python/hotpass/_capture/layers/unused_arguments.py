"""Lets layers differ in an integer argument that they never look at, such as their index.

The argument is hidden in a lazy variable. If a hook or a wrapper does look at it, it becomes an
ordinary constant again, and layers that differ in it are traced apart.
"""

import dis
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker


class _Hidden(LazyCache):
    def realize(self) -> None:
        self.vt = ConstantVariable.create(self.value)


def is_hidden(value: Any) -> bool:
    return not value.is_realized() and isinstance(value._cache, _Hidden)


def hide(
    layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call, with those integers hidden that the layer's `forward` ignores."""
    code = getattr(type(layer.value).forward, "__code__", None)
    positional = code.co_varnames[1 : code.co_argcount] if code else ()

    def hidden(name: str | None, value: Any) -> Any:
        is_integer = issubclass(type(value), ConstantVariable) and type(value.value) is int
        if is_integer and code and name in _unused_parameters(code):
            return LazyVariableTracker(_Hidden(value.value, layer.source))
        return value

    names = dict(enumerate(positional))
    return (
        [hidden(names.get(position), value) for position, value in enumerate(args)],
        {name: hidden(name, value) for name, value in kwargs.items()},
    )


@functools.cache
def _unused_parameters(code: types.CodeType) -> set[str]:
    unused = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:  # some load two
            names = instruction.argval
            unused -= {names} if isinstance(names, str) else set(names)
    return unused - set(code.co_cellvars)
