"""Traces a write into a list of tensors one position at a time, if positions share memory.

Eager goes through the list in order. AOTAutograd would compute every result from the old values,
so clipping would scale a gradient that is listed twice only once.
"""

import collections
import re
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ListVariable, TensorVariable
from torch._dynamo.variables.lists import BaseListVariable

from hotpass._compat.nodes import example
from hotpass._runtime.overlaps import memory_of

_WRITES = re.compile(r"_foreach_\w+_(\.\w+)?")


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not args or not _WRITES.fullmatch(getattr(function.value, "__name__", "")):
        return original(function, tx, args, kwargs)
    given = [x.realize() for x in (*args, *kwargs.values())]
    lengths = {len(x.items) for x in given if _is_list(x)}
    if not _is_list(given[0]) or len(lengths) > 1 or not _shares_memory(given):
        return original(function, tx, args, kwargs)
    for position in range(len(given[0].items)):
        one = [ListVariable([x.items[position]]) if _is_list(x) else x for x in given]
        keywords = dict(zip(kwargs, one[len(args) :], strict=True))
        result = original(function, tx, one[: len(args)], keywords)
    return result if result.is_python_constant() else given[0]


def _shares_memory(given: list[Any]) -> bool:
    """Whether the memory that one position writes is used at another."""
    users = collections.defaultdict(set)
    for x in given:
        for position in range(len(given[0].items)):
            users[_memory(x.items[position] if _is_list(x) else x)].add(position)
    return any(len(users[_memory(x)]) > 1 for x in given[0].items)


def _memory(variable: Any) -> int:
    variable = variable.realize()
    if not isinstance(variable, TensorVariable):
        return id(variable)
    return memory_of(example(variable.as_proxy().node))


def _is_list(variable: Any) -> bool:
    return isinstance(variable, BaseListVariable)
