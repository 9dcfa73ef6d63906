"""Finds, at each call, the tensors and settings in the objects that a step's operations use."""

import collections
import operator
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

DICTS = (dict, collections.OrderedDict)
# What torch and its schedulers keep on an optimizer for themselves.
_MACHINERY = frozenset(("state", "step", "_opt_called", "_zero_grad_profile_name"))

_PARAMETERS, _MODULES = operator.attrgetter("_parameters"), operator.attrgetter("_modules")
_values = operator.methodcaller("values")


class Reading:
    """The graph's arguments and the contents of the objects, taken apart."""

    def __init__(self, args: Sequence[Any], objects: "Sequence[Held]") -> None:
        self.leaves: list[Any] = list(args)
        self.structure: list[Any] = []  # keys and lengths
        self.dicts: list[dict[Any, Any]] = []  # those that a step may store into
        self.spans: dict[Held, range] = {}  # of each object's leaves
        for held in objects:
            start = len(self.leaves)
            held.read(self)
            self.spans[held] = range(start, len(self.leaves))
        self.structure += map(type, self.leaves)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in DICTS:
            self.add_dict(value, tuple(value))
        elif kind in (list, tuple):
            self.structure.append((kind, len(value)))
            if is_flat(value):
                self.leaves += value
            else:
                for item in value:
                    self.add(item)
        else:
            self.structure.append(None)
            self.leaves.append(value)

    def add_dict(self, items: dict[Any, Any], keys: tuple[Any, ...]) -> None:
        self.dicts.append(items)
        if not all(type(key) in (str, int) for key in keys):
            keys = ()  # so the dict is opaque
            self.structure.append("opaque")
        self.structure.append(keys)
        for key in keys:
            self.add(items[key])


def is_flat(items: Sequence[Any]) -> bool:
    """Whether to take each item as a leaf. The parameters of a group are, at no cost for each."""
    return bool(items) and isinstance(items[0], (torch.Tensor, str))


def own_names(optimizer: Any) -> tuple[str, ...]:
    return tuple(name for name in vars(optimizer) if name not in _MACHINERY)


class Held:
    """An object that Dynamo guards by identity. Compiled code does not keep it alive."""

    def __init__(self, value: Any) -> None:
        self.get: Any = weakref.ref(value)

    def read(self, reading: Reading) -> None:
        """An object whose methods are only called has nothing to add."""


class HeldOptimizer(Held):
    def read(self, reading: Reading) -> None:
        optimizer = self.get()
        reading.add_dict(vars(optimizer), own_names(optimizer))
        entries = optimizer.state.values()
        reading.dicts.append(optimizer.state)
        reading.structure += (type(optimizer.state), *map(len, entries), *chain(*entries))
        reading.leaves += optimizer.state
        reading.leaves += chain(*map(_values, entries))


class HeldScaler(Held):
    NAMES = ("_scale", "_growth_tracker", "_growth_factor", "_backoff_factor", "_growth_interval")

    def read(self, reading: Reading) -> None:
        scaler = self.get()
        reading.structure += (scaler._enabled, len(scaler._per_optimizer_states))
        reading.leaves += (getattr(scaler, name, None) for name in self.NAMES)


class HeldModule(Held):
    """Its leaves are its parameters. One that is tied or absent is there as well."""

    def read(self, reading: Reading) -> None:
        level, seen = [self.get()], set()
        while level:
            seen.update(level)
            reading.leaves += chain(*map(_values, map(_PARAMETERS, level)))
            children = chain(*map(_values, map(_MODULES, level)))
            level = [child for child in children if child is not None and child not in seen]
        reading.structure.append(len(reading.leaves))


class HeldTensors(Held):
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        references = list(map(weakref.ref, tensors))
        self.get = lambda: [reference() for reference in references]

    def read(self, reading: Reading) -> None:
        reading.leaves += self.get()

    def lead(self, tensors: Sequence[Any]) -> bool:
        """Whether they are the first of `tensors`."""
        own = self.get()
        return len(tensors) >= len(own) and all(map(operator.is_, own, tensors))
