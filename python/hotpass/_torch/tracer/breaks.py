"""Spares Dynamo from tracing down to the same graph break again and again.

After a break deep in a model, Dynamo traces each function on the way there as a frame of its own,
and each of those traces runs all the way down to the break. Here the first trace leaves a note on
every module whose call it was in, and the others stop at the first module that has one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.exc import Unsupported, unimplemented


class _Notes(threading.local):
    modules: dict[int, Any] | None = None  # by id; None while no notes are being taken


_notes = _Notes()


@contextlib.contextmanager
def noted_in(modules: dict[int, Any]) -> Iterator[None]:
    """Takes notes in `modules`. They are good until the call that is being compiled returns."""
    outer, _notes.modules = _notes.modules, modules
    try:
        yield
    finally:
        _notes.modules = outer


def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    noted = _notes.modules
    if noted is None or not tx.output.is_root_tracer():
        return original(module, tx, args, kwargs)
    if id(module.value) in noted:
        unimplemented(
            gb_type="A module with a graph break in it",
            context=type(module.value).__qualname__,
            explanation="An earlier trace of this call did not get through it.",
            hints=[],
        )
    try:
        return original(module, tx, args, kwargs)
    except Unsupported:
        noted[id(module.value)] = module.value
        raise
