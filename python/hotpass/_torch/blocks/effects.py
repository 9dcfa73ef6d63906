"""Tells whether Python state that a block could see has changed during a trace."""

from collections.abc import Iterable
from typing import Any

from torch._dynamo.variables.base import (
    AttributeMutationExisting,
    ValueMutationExisting,
    VariableTracker,
)


def output_of(side_effects: Any) -> Any:
    return side_effects.output_graph_weakref()


def note_write(side_effects: Any, variable: VariableTracker) -> None:
    """Is told of each write to a Python object that Dynamo traces."""
    Effects(output_of(side_effects)).writes.append(variable)


class Effects:
    """What Dynamo has traced of side effects, in the frame whose graph is `output`."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self.writes: list[VariableTracker] = vars(output).setdefault("hotpass_writes", [])

    def are_visible(
        self,
        since: int,
        arguments: Iterable[VariableTracker],
        sealed: Iterable[VariableTracker] = (),
    ) -> bool:
        """Whether a write after the first `since` went to something that a call can reach.

        A call reaches its arguments and whatever existed before the frame. It finds an object that
        the frame has made only through one of those, and does not look into any that is `sealed`.
        """
        written = set(map(id, self.writes[since:]))
        reached = self.reach([*arguments, *self.modified().values()], sealed)
        return not written.isdisjoint(map(id, reached))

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
        """How much Dynamo has noted, other than writes, to be done outside the graph."""
        output = self._output
        return (
            len(output.random_calls),
            len(output.root_tx.debug_locals),
            len(output.side_effects.tensor_hooks),
            len(output.side_effects.save_for_backward),
            len(output.backward_state),
        )
