"""Takes the arguments and the result of a module's call apart, and puts a result together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable
from torch.fx import Node

from hotpass._capture.layers.unused_arguments import is_hidden

_TENSORS = (variables.TensorVariable, TensorWithTFOverrideVariable)
_SEQUENCES = (variables.TupleVariable, variables.ListVariable)


@dataclass
class Arguments:
    """The tensors and sizes among a call's arguments, and a description of all the rest."""

    operands: list[Any] = field(default_factory=list)  # each one once
    pattern: list[Any] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)  # those that `pattern` knows by their ids
    containers: list[Any] = field(default_factory=list)  # those that `pattern` knows by their items

    @staticmethod
    def of(values: Sequence[Any], opaque: Sequence[Any] = ()) -> "Arguments":
        """The containers in `opaque` count as objects."""
        arguments = Arguments()
        for value in values:
            arguments._add(value, opaque)
        return arguments

    @property
    def nodes(self) -> list[Node]:
        return [operand.proxy.node for operand in self.operands]

    def _add(self, value: Any, opaque: Sequence[Any]) -> None:
        # Looking at a value that Dynamo has not needed yet would add a guard on it.
        if not value.is_realized() and issubclass(value.peek_type(), torch.Tensor):
            value = value.realize()
        value = value.unwrap()
        if type(value) in (*_TENSORS, variables.SymNodeVariable):
            if value.as_proxy().node not in self.nodes:
                self.operands.append(value)
            self.pattern.append((type(value), self.nodes.index(value.proxy.node)))
        elif type(value) in _SEQUENCES and not _is_among(value, opaque):
            self.pattern.append((type(value), len(value.items)))
            self.containers.append(value)
            for item in value.items:
                self._add(item, opaque)
        elif _is_new_dict(value) and not _is_among(value, opaque):
            self.pattern.append((dict, len(value.items)))
            self.containers.append(value)
            for key, item in value.items.items():
                self._add(key.vt, opaque)
                self._add(item, opaque)
        elif is_hidden(value):
            self.pattern.append("unused")
        elif issubclass(type(value), variables.ConstantVariable):
            self.pattern.append(("constant", repr(value.value)))
        else:
            self.pattern.append(("object", id(value)))
            self.objects.append(value)


@dataclass(frozen=True)
class _Argument:
    """An object that every call is given, and returns."""

    variable: Any

    def __repr__(self) -> str:
        return f"argument {id(self.variable)}"


def take_apart(
    result: Any, nodes: list[Node], arguments: Arguments | None = None, *, lists: bool = True
) -> Any:
    """`result`, with each tensor replaced by its index in `nodes`, which grows as needed."""
    given = arguments or Arguments()
    known_lists = [*given.containers]  # a copy of one of these would not be the same list

    def take(value: Any) -> Any:
        value = value.unwrap()
        kind = type(value)
        if kind is variables.TensorVariable or _is_among(value, given.operands):
            return place_in(nodes, value.proxy.node)
        if _is_among(value, given.objects):
            return _Argument(value)
        is_new_list = lists and kind is variables.ListVariable and not _is_among(value, known_lists)
        if (kind is variables.TupleVariable or is_new_list) and value.source is None:
            known_lists.append(value)
            return (kind, [take(item) for item in value.items])
        if issubclass(kind, variables.ConstantVariable):
            return (variables.ConstantVariable, value.value)
        raise NotReusable("it returns or stores something other than tensors and constants")

    return take(result)


def _is_new_dict(value: Any) -> bool:
    return type(value) is variables.ConstDictVariable and value.source is None


def _is_among(variable: Any, variables: Sequence[Any]) -> bool:
    return any(variable is other for other in variables)


def place_in(nodes: list[Node], node: Node) -> int:
    if node not in nodes:
        nodes.append(node)
    return nodes.index(node)


def put_together(parts: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `take_apart`."""
    if isinstance(parts, int):
        return tensors[parts]
    if isinstance(parts, _Argument):
        return parts.variable
    kind, content = parts
    if kind is variables.ConstantVariable:
        return kind.create(content)
    items = [put_together(item, tensors) for item in content]
    is_list = kind is variables.ListVariable
    return kind(items, mutation_type=ValueMutationNew()) if is_list else kind(items)


class NotReusable(Exception):
    """A module's call has to stay in the graph as it was traced."""
