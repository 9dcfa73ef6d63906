"""Keeps a factorization out of the graph if an `except` is waiting for it to fail.

A graph runs apart from the `try` that it was traced in, so that handler would never see the error.
"""

import functools
import re
import types
from typing import Any

from hotpass._capture.tracer.breaks import break_graph
from hotpass._support.bytecode import begins_except, instructions_of
from hotpass._support.location import is_editable

# These raise for a matrix that is singular, not positive definite, or too ill-conditioned.
_FACTORIZATIONS = re.compile(
    r"(linalg_)?(cholesky(_inverse)?|p?inv(erse)?|tensorinv|(tensor)?solve|lstsq"
    r"|(lu|ldl)_factor|eig(vals)?h?|svd(vals)?)"
)


def call_torch(function: Any, tx: Any, *_: Any) -> None:
    _check(tx, getattr(function.value, "__name__", ""))


def call_method(tensor: Any, tx: Any, name: str, *_: Any) -> None:
    _check(tx, name)


def _check(tx: Any, name: str) -> None:
    """Further out, the handlers in libraries are wrappers that clean up and raise again."""
    frame = tx if _FACTORIZATIONS.fullmatch(name) else None
    while frame is not None:
        is_covered = frame.block_stack or getattr(frame.current_instruction, "exn_tab_entry", None)
        is_near = frame is tx or is_editable(frame.f_code.co_filename)
        if is_covered and is_near and _has_except(frame.f_code):
            break_graph(f"{name} inside try and except", "The handler must see its failure.")
        frame = frame.parent


@functools.cache
def _has_except(code: types.CodeType) -> bool:
    instructions = instructions_of(code)
    return any(begins_except(instructions, k) for k in range(len(instructions)))
