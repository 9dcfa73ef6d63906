"""The calls that a step has recorded, and their text in the IR."""

import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hotpass._lowering.importer.literals import device_name, literal
from hotpass._step.host import Untraceable
from hotpass._support.dtypes import DTYPES


class Type(NamedTuple):
    """A size or a stride that is not a number is an expression of the IR."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "Type":
        return Type(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def is_static(self) -> bool:
        return all(type(n) is int for n in (*self.sizes, *self.strides))

    def empty(self, device: Any = None) -> torch.Tensor:
        device = device or self.device
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=device)


@functools.lru_cache(maxsize=4096)
def spell_type(kind: Type | str) -> str:
    if isinstance(kind, str):
        return kind
    device = device_name(kind.device)
    if kind.dtype not in DTYPES or device is None:
        raise Untraceable(f"it has a tensor of {kind.dtype} on {kind.device}")
    sizes, strides = (", ".join(map(str, numbers)) for numbers in (kind.sizes, kind.strides))
    return f"{DTYPES[kind.dtype]}[{sizes}]{{{strides}}}@{device}"


class Size(str):
    """An argument that is an expression of the IR."""


class Value:
    """A result of a call or, if it has a `feed`, an input of the program."""

    __slots__ = ("call", "feed", "type")

    def __init__(self, kind: Any, call: "Call | None" = None, feed: Any = None) -> None:
        self.type, self.call, self.feed = kind, call, feed


class Call:
    """`args` has every argument of the operator: values, constants, and lists of those."""

    __slots__ = ("args", "marks", "results", "target")

    def __init__(self, target: Any, args: Sequence[Any], types: Iterable[Any], marks: str) -> None:
        self.target, self.args, self.marks = target, args, marks
        self.results = [Value(kind, self) for kind in types]

    def operands(self) -> Iterator[Value]:
        for argument in self.args:
            if type(argument) is Value:
                yield argument
            elif isinstance(argument, (list, tuple)):
                yield from (item for item in argument if type(item) is Value)


def in_order(roots: Iterable[Call], among: Container[Call] | None = None) -> list[Call]:
    """The roots and the calls that they need, each as late as it can be.

    The work on one parameter is then together, even if the optimizer does each operator for all.
    """
    order: dict[Call, None] = {}
    for root in roots:
        stack = [(root, root.operands())]
        while stack:
            for value in stack[-1][1]:
                call = None if value.feed else value.call
                if call and call not in order and (among is None or call in among):
                    stack.append((call, call.operands()))
                    break
            else:
                order[stack.pop()[0]] = None
    return list(order)


def write_function(
    name: str, sizes: Sequence[Value], calls: Iterable[Call], results: Iterable[Value]
) -> tuple[str, list[Value]]:
    """The text of a function, and its inputs. The same work always gives the same text."""
    names = {value: f"%i{k}" for k, value in enumerate(sizes)}
    inputs, lines = list(sizes), list[str]()

    def spell(argument: Any) -> str:
        if type(argument) is Value:
            if argument not in names:
                names[argument] = f"%i{len(inputs)}"
                inputs.append(argument)
            return names[argument]
        if isinstance(argument, (list, tuple)):
            return f"[{', '.join(map(spell, argument))}]"
        text = f"({argument})" if type(argument) is Size else literal(argument)
        if text is None:
            raise Untraceable(f"it passes a {type(argument).__name__} to an operator")
        return text

    for call in calls:
        line = f"{_name_of(call.target)}({', '.join(map(spell, call.args))}) {call.marks}"
        defined: list[str] = []
        for result in call.results:
            own = f"%v{len(lines)}_{len(defined)}"
            defined.append(f"{own}: {spell_type(result.type)}")
            if result.feed is None:
                names[result] = own
        lines.append(f"{', '.join(defined)} = {line}" if defined else line)
    lines.append(f"return ({', '.join(map(spell, results))})")
    parameters = ", ".join(f"{names[value]}: {spell_type(value.type)}" for value in inputs)
    return "\n  ".join([f"func @{name}({parameters}) {{", *lines]) + "\n}\n", inputs


_name_of = functools.cache(str)
