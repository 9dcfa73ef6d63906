"""Proves that a layer's code cannot tell one layer from another by identity.

Guards list what code has read from an object, but not whether it has asked which object that is:
`module is model[3]`, `module in chosen`, `scales[module]`, `ref() is module`. There are many ways
to ask. All of them need a second reference to the layer or to a part of it, which the code has not
got from the layer itself, or else a constant made from its address.

So this collects every object that the traced code has had on its stack, and all that each of them
holds. Two layers are interchangeable only if none of their own parts is among those.
"""

import collections
import contextlib
import functools
import gc
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker

from hotpass._capture.layers.effects import Effects
from hotpass._capture.layers.layer_guards import fields_of
from hotpass._capture.layers.unused_arguments import is_hidden

# Dynamo searches and compares these without putting their contents on the stack.
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque, types.MappingProxyType)
# Python code cannot depend on which of two equal ones it has.
_VALUES = (int, float, complex, str, bytes, tuple, frozenset, type(None))
_MODULE_DICTS = ("_modules", "_parameters", "_buffers")


class References:
    """What the code of one layer call could reach."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._variables: dict[int, Any] = {}
        self._translators: dict[int, Any] = {}
        self._held: dict[int, frozenset[int]] = {}  # by the id of the holder
        self._given: set[int] = set()  # held by an argument, a global or a pending write
        self._strings: list[str] = []
        self._numbers: set[int] = set()
        self._alive: list[Any] = []  # so that no id is used twice

    def note(self, tx: Any) -> None:
        """Is called before each instruction of the layer."""
        self._translators[id(tx)] = tx
        for variable in tx.stack:
            self._variables[id(variable)] = variable

    def close(self, arguments: Sequence[Any], modified: Iterable[Any]) -> None:
        """Ends the trace. `modified` are the variables that had pending writes when it began."""
        effects = Effects(self._output)
        tracked = self._output.side_effects
        objects = {id(x): x for x in tracked.keepalive}
        behind = {
            id(v): objects[key] for key, v in tracked.id_to_variable.items() if key in objects
        }

        def real(variables: Iterable[Any]) -> Iterator[Any]:
            for variable in itertools.filterfalse(is_hidden, variables):
                fields = vars(variable)
                yield from (fields[name] for name in ("value", "fn") if name in fields)
                yield behind.get(id(variable)) if variable.is_realized() else variable.peek_value()

        functions: list[Any] = [getattr(tx, "funcvar", None) for tx in self._translators.values()]
        seen = (v for v in (*self._variables.values(), *functions) if _is_variable(v))
        for x in real(variable.unwrap() for variable in seen if variable.is_realized()):
            self._add(x)
        written = [
            dict(tracked.store_attr_mutations[v]) if v in tracked.store_attr_mutations else v
            for v in modified
        ]
        given = effects.reach([*arguments, *written])
        self._given.update(map(id, real([*given, *_keys_of(given)])))
        for tx in self._translators.values():
            self._given.update(id(tx.f_globals.get(name)) for name in tx.f_code.co_names)
        self._variables.clear()
        self._translators.clear()

    def absorb(self, inner: "References") -> None:
        """Adds those of a layer inside this one, whose code did not have to be traced again."""
        self._held.update(inner._held)
        self._given |= inner._given
        self._numbers |= inner._numbers
        self._strings += set(inner._strings).difference(self._strings)

    def include(self, address: int) -> bool:
        """Whether the code could reach the object with that id."""
        return address in self._given or any(address in held for held in self._held.values())

    def tell_apart(self, traced: Sequence[Any], other: Sequence[Any]) -> bool:
        """Whether the code could distinguish the traced layer's parts from another layer's."""
        pairs = [pair for pair in zip(traced, other, strict=True) if pair[0] is not pair[1]]
        own = {id(ours) for ours, _ in pairs}
        pairs_of_objects = [pair for pair in pairs if not isinstance(pair[0], _VALUES)]
        ours, theirs = ({id(pair[side]) for pair in pairs_of_objects} for side in (0, 1))
        both = ours | theirs
        containers = [x for _, x in pairs if isinstance(x, _CONTAINERS)]
        return (
            not self._given.isdisjoint(both)
            or any(
                not held.isdisjoint(theirs if holder in own else both)
                for holder, held in self._held.items()
            )
            or not ours.isdisjoint(map(id, _contents(containers)))
            or any(self._has_described(*pair) for pair in pairs_of_objects)
        )

    def _has_described(self, ours: object, theirs: object) -> bool:
        """Whether the code has had the id, the hash or the text of an object as a constant."""
        if not self._numbers.isdisjoint((id(ours), object.__hash__(ours))):
            return True
        if isinstance(ours, (*_CONTAINERS, torch.Tensor)):  # whose text Dynamo does not make
            return False
        texts = [text for text in self._strings if type(ours).__name__ in text]
        return any(repr(ours) in text for text in texts) and repr(ours) != repr(theirs)

    def _add(self, x: Any) -> None:
        if type(x) is int:
            self._numbers.add(x)
        elif type(x) is str:
            if "(" in x or "<" in x:
                self._strings.append(x)
        elif id(x) not in self._held:
            self._alive.append(x)
            self._held[id(x)] = frozenset(map(id, _held_by(x)))
            for kind in (x if isinstance(x, type) else type(x)).__mro__:
                self._add(kind)


def _is_variable(value: object) -> bool:
    return issubclass(type(value), VariableTracker)


def _keys_of(variables: Iterable[Any]) -> Iterator[Any]:
    for variable in variables:
        items = vars(variable).get("items")
        if isinstance(items, (dict, set)):
            yield from (key.vt.unwrap() for key in items if hasattr(key, "vt"))


def _held_by(x: Any) -> Iterable[Any]:
    """What traced code can get from `x` in one step."""
    if isinstance(x, (type, types.ModuleType)):
        return vars(x).values()
    held = [*fields_of(x).values()]
    if isinstance(x, _CONTAINERS):
        return [*held, *_contents([x])]
    if isinstance(x, weakref.ref):
        return [*held, x()]
    if isinstance(x, torch.nn.Module):
        return [*held, *_contents(fields_of(x).get(name) for name in _MODULE_DICTS)]
    if isinstance(x, types.FunctionType):
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        return [*held, *_contents([x.__defaults__, x.__kwdefaults__])]
    if isinstance(x, functools.partial):
        return [*held, x.func, *_contents([x.args, x.keywords])]
    return [*held, *gc.get_referents(x)]  # slots, and the parts of built-in objects


def _contents(containers: Iterable[Any]) -> list[Any]:
    """All that is in the containers, through nested ones and weak references."""
    found: dict[int, Any] = {}
    pending = list(containers)
    while pending:
        holders = [x for x in pending if issubclass(type(x), _CONTAINERS)]
        targets = [x() for x in pending if issubclass(type(x), weakref.ref)]
        pending = [x for x in (*gc.get_referents(*holders), *targets) if id(x) not in found]
        found.update((id(x), x) for x in pending)
    return list(found.values())
