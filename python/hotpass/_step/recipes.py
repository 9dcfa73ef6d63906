"""Remembers which operators a torch function calls, so that the next parameter need not ask it.

Going through torch's argument parser and dispatcher is most of the time that recording takes, and
an optimizer makes the same calls on the same types for each parameter of a kind.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotpass._step.memory import Ref
from hotpass._step.numbers import Number
from hotpass._step.signatures import Signature


class _Step(NamedTuple):
    signature: Signature
    given: list[Any]
    slots: list[tuple[int, int]]  # a position in `given`, and the value that belongs there


class Recipe:
    """Its *values* are the function's tensors and numbers, followed by each operator's results."""

    def __init__(self, values: Sequence[Ref | Number]) -> None:
        self._values = list(values)  # of the call that it is learned from
        self._unused = {id(x) for x in values if type(x) is not Ref}
        self._steps: list[_Step] = []
        self._result = 0
        self._is_complete = True

    def add(self, signature: Signature, given: list[Any], results: list[Ref]) -> None:
        places = self._places()
        slots = [(k, places[id(x)]) for k, x in enumerate(given) if id(x) in places]
        constants = [None if id(x) in places else x for x in given]
        self._is_complete &= not _has_values(constants)
        self._unused -= set(map(id, given))
        self._steps.append(_Step(signature, constants, slots))
        self._values += results

    def spoil(self) -> None:
        """The function has done something that a recipe cannot repeat."""
        self._is_complete = False

    def finish(self, result: Ref | None) -> "Recipe | None":
        """None unless all that the function did follows from the types of its values."""
        places, self._values = self._places(), []
        if not self._is_complete or self._unused or id(result) not in places:
            return None  # A number that reaches no operator has been read.
        self._result = places[id(result)]
        return self

    def follow(self, values: list[Any], apply: Callable[[Signature, list[Any]], list[Ref]]) -> Any:
        for signature, constants, slots in self._steps:
            given = constants.copy()
            for position, slot in slots:
                given[position] = values[slot]
            values += apply(signature, given)
        return values[self._result]

    def _places(self) -> dict[int, int]:
        return {id(x): k for k, x in reversed(list(enumerate(self._values)))}


def _has_values(given: Sequence[Any]) -> bool:
    return any(_has_values(x) if type(x) is list else isinstance(x, (Ref, Number)) for x in given)
