"""Takes the arguments and the result of a module's call apart, and puts a result together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew
from torch.fx import Node

_SEQUENCES = (variables.TupleVariable, variables.ListVariable)


@dataclass
class Arguments:
    """The tensors and sizes among a call's arguments, and a description of all the rest."""

    operands: list[Any] = field(default_factory=list)  # each one once
    pattern: list[Any] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)  # those that `pattern` knows by their ids

    @staticmethod
    def of(args: Sequence[Any], kwargs: dict[str, Any]) -> "Arguments":
        arguments = Arguments(pattern=[len(args), *kwargs])
        for value in (*args, *kwargs.values()):
            arguments._add(value)
        return arguments

    @property
    def nodes(self) -> list[Node]:
        return [operand.proxy.node for operand in self.operands]

    def _add(self, value: Any) -> None:
        # Looking at a value that Dynamo has not needed yet would add a guard on it.
        if not value.is_realized() and isinstance(value.peek_value(), torch.Tensor):
            value = value.realize()
        value = value.unwrap()
        if type(value) in (variables.TensorVariable, variables.SymNodeVariable):
            if value.as_proxy().node not in self.nodes:
                self.operands.append(value)
            self.pattern.append(("operand", self.nodes.index(value.proxy.node)))
        elif type(value) in _SEQUENCES:
            self.pattern.append((type(value), len(value.items)))
            for item in value.items:
                self._add(item)
        elif issubclass(type(value), variables.ConstantVariable):
            self.pattern.append(("constant", repr(value.value)))
        else:
            self.pattern.append(("object", id(value)))
            self.objects.append(value)


def take_apart(result: Any, nodes: list[Node], sequences: tuple[type, ...] = _SEQUENCES) -> Any:
    """`result`, with each tensor replaced by its index in `nodes`, which grows as needed."""
    result = result.unwrap()
    if type(result) is variables.TensorVariable:
        return place_in(nodes, result.proxy.node)
    if type(result) in sequences and result.source is None:
        return (type(result), [take_apart(item, nodes, sequences) for item in result.items])
    if issubclass(type(result), variables.ConstantVariable):
        return (variables.ConstantVariable, result.value)
    raise NotReusable("it returns something other than tensors and constants")


def place_in(nodes: list[Node], node: Node) -> int:
    if node not in nodes:
        nodes.append(node)
    return nodes.index(node)


def put_together(parts: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `take_apart`."""
    if isinstance(parts, int):
        return tensors[parts]
    kind, content = parts
    if kind is variables.ConstantVariable:
        return kind.create(content)
    items = [put_together(item, tensors) for item in content]
    is_list = kind is variables.ListVariable
    return kind(items, mutation_type=ValueMutationNew()) if is_list else kind(items)


class NotReusable(Exception):
    """A module's call has to stay in the graph as it was traced."""
