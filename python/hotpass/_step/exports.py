"""Gets the results of a recorded step out of its program: outputs, gradients and new state."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hotpass._step.code import is_constant
from hotpass._step.host import Term, Untraceable, pick
from hotpass._step.memory import Cell, Feed, Memory, Ref
from hotpass._step.numbers import DeviceNumber, HostNumber
from hotpass._step.plans import Frame, Source
from hotpass._step.shadows import Store
from hotpass._step.tensors import Traced
from hotpass._step.values import Type, Value

Effect = Callable[[Frame], object]


class Exports:
    def __init__(self, memory: Memory) -> None:
        self.results: list[Value] = []
        self.fresh: list[tuple[Type, Any]] = []
        self.targets: dict[Cell, Value] = {}  # the inputs that are new state
        self._memory = memory
        self._sources: dict[Cell, tuple[Ref, Source]] = {}

    def of_tensor(self, ref: Ref, *, is_state: bool = False) -> Source:
        cell, position = ref.cell, ref.cell.position
        if ref.position is not None:
            return _entry("leaves", ref.position)
        shares = any(c.position is not None or c in self._sources for c in cell.sharers or ())
        if position is not None and not ref.views:
            return lambda frame: frame.leaves[position].detach()
        if cell in self._sources:
            first, source = self._sources[cell]
            if first is ref:
                return source
            if not (first.views or ref.views):
                return lambda frame: source(frame).detach()
        if shares or position is not None or cell in self._sources:
            raise Untraceable("it gives out a view of a tensor that it also gives out")
        self._sources[cell] = ref, self._new_tensor(ref, is_state)
        return self._sources[cell][1]

    def _new_tensor(self, ref: Ref, is_state: bool) -> Source:
        cell = ref.cell
        if isinstance(cell.content, Term):
            index = cell.content.index
            return lambda frame: frame.terms[index].clone()
        if is_state and cell.fill is not None and not ref.views:
            # The first step then has the same program as all later ones.
            first, number = cell.fill
            first.feed = Feed("fresh", len(self.fresh))
            self.fresh.append((cell.type, number))
            self.targets[cell] = first
            return _entry(*first.feed)
        self.results.append(self._memory.converted(self._memory.read(ref), ref.type))
        return _entry("results", len(self.results) - 1)

    def of_value(self, value: Any) -> Source:
        if type(value) is Traced:
            if value.requires_grad and value._ref.position is None:
                raise Untraceable("it keeps a tensor with a history")
            return self.of_tensor(value._ref, is_state=True)
        if isinstance(value, HostNumber):
            return _entry("terms", value.term.index)
        if isinstance(value, DeviceNumber):
            tensor = self.of_value(value.tensor)
            return lambda frame: tensor(frame).item()
        if type(value) is tuple:
            items = list(map(self.of_value, value))
            return lambda frame: tuple(item(frame) for item in items)
        if not is_constant(value):
            raise Untraceable(f"it keeps a {type(value).__name__}")
        return lambda frame: value

    def store(self, store: Store) -> Effect:
        target, owner, key, value = store
        source = self.of_value(value)

        def effect(frame: Frame) -> None:
            items = frame.dicts[target]
            if owner is not None and key is None:
                items[frame.leaves[owner]] = {}
            else:
                (items if owner is None else items[frame.leaves[owner]])[key] = source(frame)

        return effect

    def set_gradient(self, owner: int, gradient: Ref | None) -> Effect:
        source = (lambda frame: None) if gradient is None else self.of_tensor(gradient)
        return lambda frame: setattr(frame.leaves[owner], "grad", source(frame))

    def unless(self, skips: Ref, effects: list[Effect]) -> Effect:
        """This waits for the device, as the scaler does in eager."""
        condition = self.of_tensor(skips)

        def effect(frame: Frame) -> None:
            for each in () if condition(frame).item() else effects:
                each(frame)

        return effect


def write_scalars(cells: Iterable[Cell]) -> list[Effect]:
    """Stores the terms that CPU scalars have come to hold."""
    pairs = [
        (cell.position, cell.content.index)
        for cell in cells
        if cell.is_written and cell.position is not None and isinstance(cell.content, Term)
    ]
    if not pairs:
        return []
    tensors, terms = map(pick, zip(*pairs, strict=True))
    return [lambda frame: torch._foreach_copy_(tensors(frame.leaves), terms(frame.terms))]


def _entry(name: str, index: int) -> Source:
    return functools.partial(_lookup, name, index)


def _lookup(name: str, index: int, frame: Frame) -> Any:
    return getattr(frame, name)[index]
