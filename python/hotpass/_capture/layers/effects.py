"""Tells whether Python state that a layer could see has changed during a trace."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.base import (
    AttributeMutationExisting,
    ValueMutationExisting,
    VariableTracker,
)

_PLAIN = (bool, int, str, type(None))


class _Store(NamedTuple):
    """A write to an attribute."""

    variable: VariableTracker
    name: str
    before: Any  # a variable; if the frame had not written there yet, the value itself


class Write(NamedTuple):
    variable: Any
    name: str | None  # of the attribute, or None if it changes a container


def output_of(side_effects: Any) -> Any:
    return side_effects.output_graph_weakref()


def note_write(side_effects: Any, variable: VariableTracker) -> None:
    """Is told of each write to a Python object that Dynamo traces."""
    output = output_of(side_effects)
    if not _is_being_built(variable, output.current_tx):
        Effects(output).writes.append(variable)


def _is_being_built(variable: VariableTracker, tx: Any) -> bool:
    """`f(x, *args)` fills a new list. If anything keeps that, the write to the keeper counts."""
    instruction = tx.current_instruction
    if instruction.opname not in ("LIST_APPEND", "LIST_EXTEND", "DICT_MERGE", "DICT_UPDATE"):
        return False
    return len(tx.stack) >= instruction.arg and tx.stack[-instruction.arg] is variable


def note_store(side_effects: Any, variable: Any, name: str, *_: Any) -> None:
    """Is told just before `note_write` is, if the write is to an attribute."""
    effects, stored = Effects(output_of(side_effects)), side_effects.store_attr_mutations
    if name in stored.get(variable, ()):
        before = stored[variable][name]
    elif isinstance(variable.mutation_type, AttributeMutationExisting):
        before = inspect.getattr_static(vars(variable).get("value"), name, ...)
    else:
        before = ...
    effects.stores[len(effects.writes)] = _Store(variable, name, before)


class Effects:
    """What Dynamo has traced of side effects, in the frame whose graph is `output`."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self.writes: list[VariableTracker] = vars(output).setdefault("hotpass_writes", [])
        self.stores: dict[int, _Store] = vars(output).setdefault("hotpass_stores", {})
        self.hooked: list[VariableTracker] = vars(output).setdefault("hotpass_hooked", [])
        # For the variable of each layer's part that the layer has written to, the part's id.
        self.owned: dict[int, int] = vars(output).setdefault("hotpass_owned", {})

    def visible_writes(
        self,
        since: int,
        arguments: Iterable[VariableTracker],
        sealed: Iterable[VariableTracker] = (),
    ) -> list[Write]:
        """The writes after the first `since` that went to something that a call can reach.

        A call reaches its arguments and whatever existed before the frame. It finds an object that
        the frame has made only through one of those, and does not look into any that is `sealed`.
        A write that has been undone does not count.
        """
        reached = set(map(id, self.reach([*arguments, *self.modified().values()], sealed)))
        earliest: dict[tuple[int, str], _Store] = {}
        containers: dict[int, Write] = {}
        for index, variable in enumerate(self.writes[since:], since):
            if id(variable) in reached:
                store = self.stores.get(index)
                if store is None or store.variable is not variable:
                    containers[id(variable)] = Write(variable, None)
                else:
                    earliest.setdefault((id(variable), store.name), store)
        lasting = (store for store in earliest.values() if not self._is_undone(store))
        return [*containers.values(), *(Write(store.variable, store.name) for store in lasting)]

    def _is_undone(self, store: _Store) -> bool:
        stored = self._output.side_effects.store_attr_mutations.get(store.variable, {})
        now, before = stored.get(store.name), store.before
        if now is None or now is before:
            return now is before
        constant = _constant(before) if isinstance(before, VariableTracker) else before
        return type(constant) in _PLAIN and repr(constant) == repr(_constant(now))

    def reach(
        self, roots: Iterable[Any], sealed: Iterable[VariableTracker] = ()
    ) -> list[VariableTracker]:
        """The variables among `roots`, and all that they hold."""
        attributes = self._output.side_effects.store_attr_mutations
        pending: list[Any] = list(roots)
        seen: dict[int, Any] = {id(variable): variable for variable in sealed}
        reached: list[VariableTracker] = []
        while pending:
            start = len(reached)
            VariableTracker.visit(reached.append, pending, seen)
            pending = [dict(attributes[v]) for v in reached[start:] if v in attributes]
        return reached

    def modified(self) -> dict[int, VariableTracker]:
        """The objects from before the frame that it has written to, by their ids."""
        effects = self._output.side_effects
        existing = (AttributeMutationExisting, ValueMutationExisting)
        return {
            key: variable
            for key, variable in effects.id_to_variable.items()
            if isinstance(variable.mutation_type, existing) and effects.is_modified(variable)
        }

    def deferred(self) -> tuple[int, ...]:
        """How much Dynamo has noted, other than writes, to be done later or outside the graph."""
        output = self._output
        return (
            len(output.random_calls),
            len(output.root_tx.debug_locals),
            len(output.side_effects.tensor_hooks),
            len(output.side_effects.save_for_backward),
            len(output.backward_state),
            len(self.hooked),
            getattr(output, "hotpass_conditions", 0),  # branches on tensors that became guards
        )


def _constant(variable: Any) -> Any:
    """Its value if that is a constant, which Dynamo then guards on. Otherwise, an ellipsis."""
    if not variable.is_realized() and variable.peek_type() not in _PLAIN:
        return ...
    variable = variable.realize()
    return variable.value if isinstance(variable, ConstantVariable) else ...
