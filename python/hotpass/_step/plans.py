"""A step that has been linked for one state of its objects, and how a call runs it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from hotpass._runtime.executable import Executable
from hotpass._runtime.overlaps import storage_of
from hotpass._step.host import pick
from hotpass._step.memory import Feed
from hotpass._step.objects import Reading
from hotpass._step.values import Type

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]

_GRADIENT = operator.attrgetter("grad")


@dataclass(slots=True)
class Frame:
    """The values of one call."""

    leaves: list[Any]
    dicts: list[dict[Any, Any]]
    terms: list[Any]
    fresh: list[torch.Tensor]  # new state, which the program finds filled with its first value
    results: list[Any]


Source = Callable[[Frame], Any]


@dataclass
class Conditions:
    """What a call must find for a plan to apply."""

    structure: list[Any]
    owners: Picker  # the tensors whose gradients are further leaves
    gradient_types: list[type]
    firsts: Picker  # these and the next are the same objects
    repeats: Picker
    tensors: Picker  # and these all differ
    has_overlaps: bool
    unguarded: Picker  # the ones whose types Dynamo does not check
    types: TensorGuards
    overlaps: Callable[[Sequence[Any]], bool]
    evaluate: Callable[[list[Any]], list[Any] | None]

    def bind(self, reading: Reading) -> Frame | None:
        if reading.structure != self.structure:
            return None
        gradients = list(map(_GRADIENT, self.owners(reading.leaves)))
        leaves = reading.leaves + gradients
        holds = (
            list(map(type, gradients)) == self.gradient_types
            and all(map(operator.is_, self.firsts(leaves), self.repeats(leaves)))
            and self.types.check(*self.unguarded(leaves))
            and self._share_as_before(leaves)
        )
        terms = self.evaluate(leaves) if holds else None
        return None if terms is None else Frame(leaves, reading.dicts, terms, [], [])

    def _share_as_before(self, leaves: list[Any]) -> bool:
        tensors = self.tensors(leaves)
        if len(set(map(storage_of, tensors))) == len(tensors):
            return not self.has_overlaps
        return len(set(map(id, tensors))) == len(tensors) and self.overlaps(leaves)


@dataclass
class Plan:
    conditions: Conditions
    text: str
    feeds: list[Feed]
    fresh: list[tuple[Type, Any]]
    written: Picker
    differentiated: Picker
    cleared: Picker  # their gradients are replaced unread, so they can be freed first
    effects: list[Source]
    results: list[Source]
    executable: Executable | None = None

    def __post_init__(self) -> None:
        self._arrange: Picker | None = None

    def run(self, frame: Frame) -> list[Any]:
        for tensor in self.cleared(frame.leaves):
            tensor.grad = None
        frame.fresh = [kind.empty().fill_(number) for kind, number in self.fresh]
        with torch.no_grad(), torch._C._DisableAutocast():
            assert self.executable is not None
            try:
                frame.results = self.executable.forward(self._arguments(frame))
            finally:  # once the device has work
                torch.autograd.graph.increment_version(self.written(frame.leaves))
            for effect in self.effects:
                effect(frame)
        return [result(frame) for result in self.results]

    def _arguments(self, frame: Frame) -> list[Any]:
        if self._arrange is None:
            terms = len(frame.leaves)
            starts = {"leaves": 0, "terms": terms, "fresh": terms + len(frame.terms)}
            self._arrange = pick([starts[source] + index for source, index in self.feeds])
        return list(self._arrange(frame.leaves + frame.terms + frame.fresh))
