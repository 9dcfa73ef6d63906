"""The arithmetic that an update does on the host: on learning rates, step counts and the like.

It is recorded as a list of terms. Each call evaluates them again from the present settings, so a
scheduled value is an input of the program. Each branch on such a value leaves a check in the list.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch


class Untraceable(BaseException):
    """The step does something that cannot be recorded. `except Exception` must not swallow it."""


class Term:
    """A value on the host. `value` is what it is in the call that is being recorded."""

    __slots__ = ("index", "value")

    def __init__(self, index: int, value: Any) -> None:
        self.index, self.value = index, value


def pick(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter`, but gives a tuple for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple(items[i] for i in positions)


class HostProgram:
    """Computes terms from the *leaves*: the tensors and settings that a call has found."""

    def __init__(self, leaves: list[Any], *, merges: bool) -> None:
        self._merges = merges
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...], bool]] = []
        self._known: dict[Any, Term] = {}
        self._merged: dict[Any, list[int]] = {}
        self._leaves = Term(0, leaves)

    def leaf(self, position: int, role: Hashable = None) -> Term:
        """Equal leaves with one `role`, such as all step counts, are one term while they agree."""
        value = self._leaves.value[position]
        if role is not None and self._merges:
            is_tensor = isinstance(value, torch.Tensor)
            key = (role, value.dtype if is_tensor else type(value), repr(_number(value)))
            group = self._merged.setdefault(key, [])
            group.append(position)
            position = group[0]
        return self.apply(operator.getitem, self._leaves, position)

    def apply(self, function: Callable[..., Any], *args: Any) -> Term:
        operands = [x if isinstance(x, Term) else self._constant(x) for x in args]
        indices = tuple(x.index for x in operands)
        term = self._known.get((function, indices))
        if term is None:
            term = self._add(function, indices, function(*(x.value for x in operands)))
            self._known[function, indices] = term
        return term

    def pin(self, term: Term) -> Any:
        """The present value of `term`, which each later call must then have too."""
        if ("pin", term.index) not in self._known:
            expected = self._constant(term.value)
            check = self._add(_is_same, (term.index, expected.index), True, is_check=True)
            self._known["pin", term.index] = check
        return term.value

    def finish(self) -> Callable[[list[Any]], list[Any] | None]:
        """A function from the leaves to the value of each term, or to None if a check fails."""
        steps = [(function, pick(indices), is_check) for function, indices, is_check in self._steps]
        groups = [pick(group) for group in self._merged.values() if len(group) > 1]

        def evaluate(leaves: list[Any]) -> list[Any] | None:
            if not all(_agree(group(leaves)) for group in groups):
                return None
            values = [leaves]
            try:
                for function, operands, is_check in steps:
                    values.append(function(*operands(values)))
                    if is_check and not values[-1]:
                        return None
            except Exception:  # eager will raise it, at its place in the step
                return None
            return values

        return evaluate

    def _constant(self, value: Any) -> Term:
        key = (type(value), repr(value))
        if key not in self._known:
            self._known[key] = self._add(lambda: value, (), value)
        return self._known[key]

    def _add(
        self, function: Any, indices: tuple[int, ...], value: Any, *, is_check: bool = False
    ) -> Term:
        self._steps.append((function, indices, is_check))
        return Term(len(self._steps), value)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _agree(values: tuple[Any, ...]) -> bool:
    is_tensor = isinstance(values[0], torch.Tensor)
    return len(set(map(torch.Tensor.item, values) if is_tensor else values)) == 1


def _is_same(value: Any, expected: Any) -> bool:
    return value is expected or (type(value) is type(expected) and bool(value == expected))
