"""Spares Dynamo from tracing down to the same graph break again and again.

After a break deep in a model, Dynamo traces each function on the way there as a frame of its own,
and each of those traces runs all the way down to the break. Here the first trace makes a note of
every call of a module's method that it was in, and the others stop at the first such call.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch._dynamo.exc import Unsupported, unimplemented
from torch._dynamo.variables import UnspecializedNNModuleVariable, VariableTracker

from hotpass._capture.records import KNOWN_BREAK, note_break


class _Notes(threading.local):
    calls: set[Any] | None = None  # None while no notes are being taken


_notes = _Notes()


@contextlib.contextmanager
def noted_in(calls: set[Any]) -> Iterator[None]:
    """Takes notes in `calls`. They are good until the call that is being compiled returns."""
    outer, _notes.calls = _notes.calls, calls
    try:
        yield
    finally:
        _notes.calls = outer


def break_graph(what: str, why: str) -> NoReturn:
    """Has Python run the instruction that is being traced. The report shows both texts."""
    unimplemented(gb_type=what, context="", explanation=why, hints=[])


def log_graph_break(
    original: Callable[..., None], tx: Any, code_options: Any, reason: str, exc: Any
) -> None:
    note_break(exc)
    original(tx, code_options, reason, exc)


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    first = next(iter((*function.self_args(), *args)), None)
    # Dynamo calls a Triton kernel's grid with a plain dict.
    receiver = first.unwrap() if isinstance(first, VariableTracker) else None
    is_method = issubclass(type(receiver), UnspecializedNNModuleVariable)
    if _notes.calls is None or not is_method or not tx.output.is_root_tracer():
        return original(function, tx, args, kwargs)
    module: Any = getattr(receiver, "value", None)
    call = (function.get_code(), id(module))
    if call in _notes.calls:
        unimplemented(
            gb_type=KNOWN_BREAK,
            context=f"{type(module).__qualname__}.{function.get_name()}",
            explanation="An earlier trace of this call did not get through it.",
            hints=[],
        )
    try:
        return original(function, tx, args, kwargs)
    except Unsupported:
        _notes.calls.add(call)
        raise
