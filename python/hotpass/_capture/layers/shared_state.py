"""Replays a layer's writes to Python state, such as its share of an auxiliary loss.

    losses.append(loss)                  a list that the layer only appends to
    state.loss = state.loss + loss       an attribute or a dict that all layers share
    self.loss = loss                     an attribute of the layer's own

The values written become outputs of the layer graph, and the shared values before the call become
its inputs. What is shared is learned from a layer that could not be reused because it wrote there.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch._dynamo import variables
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Source

from hotpass._capture.layers.calls import LayerCall
from hotpass._capture.layers.effects import Effects, Write
from hotpass._capture.layers.layer_guards import evaluate
from hotpass._capture.layers.values import NotReusable

# Those whose attributes Dynamo keeps nowhere but in its table of pending writes.
_OBJECTS = (
    variables.UserDefinedObjectVariable,
    variables.UserDefinedClassVariable,
    variables.CellVariable,
)


class Store(NamedTuple):
    """Where a layer has put a value."""

    how: str  # "append", "item" or "attribute"
    target: Any  # a shared variable, or the source of a part of the layer
    key: Any = None
    options: tuple[Any, ...] = ()  # the further arguments of Dynamo's `store_attr`


@dataclass(frozen=True, eq=False)
class SharedState:
    """The variables that the layers of one stack write to."""

    lists: tuple[Any, ...] = ()
    dicts: tuple[Any, ...] = ()
    attributes: tuple[tuple[Any, str], ...] = ()

    def covers(self, write: Write) -> bool:
        if write.name is None:
            return any(write.variable is known for known in (*self.lists, *self.dicts))
        return any(write.variable is v and write.name == name for v, name in self.attributes)

    def variables(self) -> list[Any]:
        return [*self.lists, *self.dicts, *(variable for variable, _ in self.attributes)]

    def extended(self, writes: Sequence[Write]) -> "SharedState":
        state = self
        for write in writes:
            lists, dicts, attributes = state.lists, state.dicts, state.attributes
            if state.covers(write):
                continue
            if write.name is not None and isinstance(write.variable, _OBJECTS):
                state = SharedState(lists, dicts, (*attributes, (write.variable, write.name)))
            elif write.name is None and type(write.variable) is variables.ListVariable:
                state = SharedState((*lists, write.variable), dicts, attributes)
            elif write.name is None and type(write.variable) is variables.ConstDictVariable:
                state = SharedState(lists, (*dicts, write.variable), attributes)
        return state

    def values(self, output: Any) -> list[Any]:
        """What a layer can read there now, which counts among its arguments."""
        stored = output.side_effects.store_attr_mutations
        found = [stored[variable][name] for variable, name in self.attributes]
        for variable in self.dicts:
            found += [part for key, value in variable.items.items() for part in (key.vt, value)]
        return found


@dataclass
class Stores:
    """The stores of one traced layer call."""

    call: LayerCall
    shared: SharedState
    stores: list[Store] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    own: list[Any] = field(default_factory=list)  # the variables of the layer's parts among them
    _lists: list["_AppendOnly"] = field(default_factory=list)
    _dicts: list[dict[Any, Any]] = field(default_factory=list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._dicts = [dict(variable.items) for variable in self.shared.dicts]
        self._lists = [_AppendOnly(variable.items) for variable in self.shared.lists]
        for variable, watched in zip(self.shared.lists, self._lists, strict=True):
            variable.items = watched
        try:
            yield
        finally:
            for variable, watched in zip(self.shared.lists, self._lists, strict=True):
                watched.was_read |= variable.items is not watched
                variable.items = list.copy(variable.items)

    def is_own(self, write: Write) -> bool:
        """Whether it sets an attribute of a part of the layer, or replaces one of its buffers."""
        source = write.variable.source
        if source is None or self.call.source.name not in source.name:
            return False
        if write.name is None:
            return source.name.endswith(("._buffers", "['_buffers']"))
        return isinstance(write.variable, variables.UserDefinedObjectVariable)

    def collect(self, writes: Sequence[Write]) -> None:
        """Takes the call's visible writes, each of which is shared or the layer's own."""
        for variable, watched in zip(self.shared.lists, self._lists, strict=True):
            if watched.was_read:
                raise NotReusable("it reads a list that each layer appends to")
            for value in variable.items[watched.start :]:
                self._add(Store("append", variable), value)
        for variable, before in zip(self.shared.dicts, self._dicts, strict=True):
            if len(before) != len(variable.items) or any(k not in variable.items for k in before):
                raise NotReusable("it changes the keys of a dict that the layers share")
            for key, value in variable.items.items():
                if value is not before[key]:
                    self._add(Store("item", variable, key.vt), value)
        tracked = self.call.tx.output.side_effects
        for write in {(id(w.variable), w.name): w for w in writes}.values():
            variable, is_own = write.variable, not self.shared.covers(write)
            self.own += [variable] * is_own
            if write.name is not None:
                kinds = getattr(tracked, "attr_mutation_kinds", {}).get(variable)
                options = (kinds[write.name],) if kinds else ()
                target = variable.source if is_own else variable
                value = tracked.store_attr_mutations[variable][write.name]
                self._add(Store("attribute", target, write.name, options), value)
            elif is_own:
                self._add_buffers(variable)

    def same_as(self, other: "Stores") -> bool:
        return self._spelled() == other._spelled()

    def _spelled(self) -> list[Any]:
        def name(target: Any) -> Any:
            is_own = isinstance(target, Source)
            return target.name.replace(self.call.source.name, "") if is_own else id(target)

        return [(how, name(at), _constant(key), options) for how, at, key, options in self.stores]

    def take_back(self) -> None:
        """Removes what the traced call has appended. Its other stores are overwritten."""
        for variable, watched in zip(self.shared.lists, self._lists, strict=True):
            del variable.items[watched.start :]

    def replay(self, call: LayerCall, values: Sequence[Any]) -> None:
        """Makes the same stores for another layer."""
        tx = call.tx
        for (how, target, key, options), value in zip(self.stores, values, strict=True):
            if isinstance(target, Source):
                source = call.own(target, self.call)
                target = _variable_at(tx, source)
                Effects(tx.output).owned[id(target)] = id(evaluate(tx, source))
                if how == "item":  # so that Dynamo does not list the old buffers
                    _variable_at(tx, _owner(source)).is_state_mutated = True
            if how == "attribute":
                tx.output.side_effects.store_attr(target, key, value, *options)
            elif how == "append":
                target.call_method(tx, "append", [value], {})
            else:
                target.call_method(tx, "__setitem__", [key, value], {})

    def _add(self, store: Store, value: Any) -> None:
        self.stores.append(store)
        self.values.append(value)

    def _add_buffers(self, variable: Any) -> None:
        buffers = evaluate(self.call.tx, variable.source)
        if [_constant(key.vt) for key in variable.items] != list(buffers):
            raise NotReusable("it adds or removes a buffer")
        tracked = self.call.tx.output.side_effects
        for (key, value), buffer in zip(variable.items.items(), buffers.values(), strict=True):
            if not value.is_realized():
                is_unchanged = value.peek_value() is buffer
            else:
                is_unchanged = buffer in tracked and tracked[buffer] is value.unwrap()
            if not is_unchanged:
                self._add(Store("item", variable.source, key.vt), value)


def _variable_at(tx: Any, source: Source) -> Any:
    return VariableBuilder(tx, source)(evaluate(tx, source)).realize()


def _owner(source: Any) -> Source:
    """The module whose `_buffers` lie at `source`."""
    name = source.name.removesuffix("._buffers").removesuffix(".__dict__['_buffers']")
    while source.name != name:
        source = source.base
    owner: Source = source
    return owner


def _constant(key: Any) -> Any:
    if key is None or isinstance(key, str):
        return key
    return key.as_python_constant() if key.is_python_constant() else id(key)


class _AppendOnly(list[Any]):
    """The items of a list variable, which note any use but `append`."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__(items)
        self.start, self.was_read = len(items), False

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]


def _noting(name: str) -> Callable[..., Any]:
    def method(items: _AppendOnly, *args: Any, **kwargs: Any) -> Any:
        items.was_read = True
        return getattr(list, name)(items, *args, **kwargs)

    return method


for _name in vars(list).keys() - {"append", "__new__", "__init__", "__getattribute__"}:
    if callable(vars(list)[_name]):
        setattr(_AppendOnly, _name, _noting(_name))
