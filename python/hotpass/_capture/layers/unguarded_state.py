"""Compares what a trace may depend on although Dynamo has no guard for it.

That is done while tracing alone. Dynamo would not notice a later change either.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from hotpass._capture.layers.layer_guards import Snapshot, fields_of
from hotpass._compat.nodes import example

_CONSTANTS = (int, float, complex, str, bytes, tuple, frozenset, type(None))


def agree(first: Snapshot, second: Snapshot) -> bool:
    """Whether two matching snapshots also agree in absent attributes, aliases and exact types."""
    pairs = zip(first.visited, second.visited, strict=True)
    return (
        _aliases(first.visited) == _aliases(second.visited)
        and _exact_types(first.values) == _exact_types(second.values)
        and all(ours is theirs or [*_names(ours)] == [*_names(theirs)] for ours, theirs in pairs)
    )


def leaf_flags(operands: Iterable[Node]) -> tuple[Any, ...]:
    """Which of the operands are leaves, and which are parameters."""
    tensors = (x for x in map(example, operands) if isinstance(x, torch.Tensor))
    return tuple((x.is_leaf, isinstance(x, torch.nn.Parameter)) for x in tensors)


def _aliases(objects: Iterable[Any]) -> list[int]:
    """Numbers the objects, so that only identical ones get the same number."""
    numbers: dict[int, int] = {}
    return [
        numbers.setdefault(id(x), len(numbers)) for x in objects if not isinstance(x, _CONSTANTS)
    ]


def _exact_types(value: Any) -> Any:
    """What `==` overlooks: `True` is not 1, and -0.0 is not 0.0."""
    if isinstance(value, dict):
        return type(value), _exact_types([*value.items()])
    if isinstance(value, (tuple, list, set, frozenset)):
        return type(value), [*map(_exact_types, value)]
    return repr(value) if isinstance(value, (float, complex)) else type(value)


def _names(value: object) -> Iterator[Any]:
    """Which attributes an object has beyond those of its class, and what it is called."""
    fields = fields_of(value)
    # Dynamo leaves marks on the tensors of the layers that it has traced.
    yield from (name for name in fields if not str(name).startswith("_dynamo"))
    if inspect.isfunction(value):
        yield value.__name__
    if isinstance(value, torch.nn.Module):
        yield from (tuple(fields[kind]) for kind in ("_parameters", "_buffers", "_modules"))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            slots = filter(inspect.ismemberdescriptor, vars(kind).values())
            yield from (_is_set(slot, value) for slot in slots)


def _is_set(slot: Any, value: object) -> bool:
    try:
        slot.__get__(value)
    except AttributeError:
        return False
    return True
