"""Runs one of torch's optimizers on one parameter of each kind, and copies the work for the rest.

These optimizers treat each parameter on its own. Two parameters of a group are of one kind if they
agree in their types, in those of their gradients and state, and in their counts on the host.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from hotpass._step.batching import is_matmul
from hotpass._step.host import Term
from hotpass._step.memory import Cell, Ref
from hotpass._step.tensors import Recorder, Traced
from hotpass._step.values import Call, Value, in_order, write_function


class _Parameter:
    def __init__(self, tensor: Traced, state: dict[str, Any]) -> None:
        self.tensor, self.state = tensor, dict(state)
        self.refs: list[Ref] = [x._ref for x in (tensor, tensor.grad, *state.values())]  # type: ignore[union-attr]
        self.contents = [ref.cell.content for ref in self.refs]

    def kind(self) -> tuple[Any, ...]:
        contents = (x if isinstance(x, Term) else x.type for x in self.contents)
        return (*self.state, *(ref.type for ref in self.refs), *contents)


@contextlib.contextmanager
def one_of_each_kind(optimizer: Any, recorder: Recorder) -> Iterator[None]:
    """The enclosed step of the shadow `optimizer` sees only the first parameter of each kind."""
    groups, state = optimizer.param_groups, optimizer.state
    lists = [group["params"] for group in groups]
    if not all(type(x) is Traced for entry in state.values() for x in entry.values()):
        yield
        return
    found = [[_Parameter(p, state.get(p, {})) for p in ps if p.grad is not None] for ps in lists]
    if not _are_independent([parameter for group in found for parameter in group]):
        yield
        return
    kinds: list[list[_Parameter]] = []
    for group, parameters in zip(groups, found, strict=True):
        by_kind: dict[Any, list[_Parameter]] = {}
        for parameter in parameters:
            by_kind.setdefault(parameter.kind(), []).append(parameter)
        group["params"] = [members[0].tensor for members in by_kind.values()]
        kinds += by_kind.values()
    with recorder.memory.logging() as calls:
        yield
    for group, parameters in zip(groups, lists, strict=True):
        group["params"] = parameters
    updates: dict[_Parameter, _Update] = {}
    for members in (members for members in kinds if len(members) > 1):
        update = _Update(members[0], state.get(members[0].tensor, {}), calls, recorder)
        updates |= dict.fromkeys(members[1:], update)
    for parameter in (parameter for group in found for parameter in group):
        if parameter in updates:
            updates[parameter].repeat(parameter, state)
        elif not parameter.state and parameter.tensor in state:
            state[parameter.tensor] = state.pop(parameter.tensor)  # for eager's order of entries


def _are_independent(parameters: list[_Parameter]) -> bool:
    refs = [ref for parameter in parameters for ref in parameter.refs]
    values = [ref.cell.content for ref in refs if isinstance(ref.cell.content, Value)]
    return (
        len({ref.cell for ref in refs}) == len(refs)
        and len(set(values)) == len(values)
        and not any(ref.views for ref in refs)
    )


class _Update:
    """What the step, which has made `calls`, has done with the first parameter of a kind.

    It becomes an IR function, unless it has matmuls, which must stay in sight to be batched.
    """

    def __init__(
        self, first: _Parameter, entry: dict[str, Any], calls: set[Call], recorder: Recorder
    ) -> None:
        self._first, self._calls, self._recorder = first, calls, recorder
        self._new = {k: x._ref.cell for k, x in entry.items() if x is not first.state.get(k)}
        cells = [*(ref.cell for ref in first.refs), *self._new.values()]
        # New state stays outside, where it can become an input.
        inside = calls - {cell.fill[0].call for cell in self._new.values() if cell.fill}
        contents = (cell.content for cell in cells if isinstance(cell.content, Value))
        self._results: list[Any] = [x for x in contents if x.call in inside]
        body = in_order((x.call for x in self._results), inside)
        self._name = ""
        if body and not any(map(is_matmul, body)):
            self._name = f"update{len(recorder.memory.functions)}"
            text, self._inputs = write_function(self._name, (), body, self._results)
            recorder.memory.functions.append(text)

    def repeat(self, other: _Parameter, state: Any) -> None:
        first, memory = self._first, self._recorder.memory
        copies = dict(zip(first.contents, other.contents, strict=True))

        def copy(x: Any) -> Any:
            if type(x) is not Value:
                return [*map(copy, x)] if type(x) is list else x
            if x not in copies and x.call in self._calls:
                types = [result.type for result in x.call.results]
                call = Call(x.call.target, copy(x.call.args), types, x.call.marks)
                copies.update(zip(x.call.results, call.results, strict=True))
            return copies.get(x, x)

        if self._name:
            types = [*(x.type for x in self._results), "object"]
            call = Call("call_forward", [self._name, *map(copy, self._inputs)], types, "")
            copies.update(zip(self._results, call.results, strict=False))
        for own, before, ref in zip(first.refs, first.contents, other.refs, strict=True):
            if own.cell.content is not before:
                memory.write(ref, copy(own.cell.content))
        for name, cell in self._new.items():
            fill = cell.fill and (copy(cell.fill[0]), cell.fill[1])
            ref = Ref(Cell(cell.type, fill[0] if fill else copy(cell.content), fill=fill))
            if cell.is_written:
                memory.write(ref, copy(cell.content))
            state[other.tensor][name] = self._recorder.tensor(ref)
