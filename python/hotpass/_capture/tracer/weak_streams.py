"""Keeps Dynamo from holding a weak reference to a stream or an event.

In older releases of torch, those of CUDA do not clear their weak references when they are freed.
Reading or dropping such a reference afterwards crashes the process.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import index_to_external_object_weakref

from hotpass._compat.frames import never_a_frame

_guarded_by_identity: dict[int, object] = {}


def register_object(original: Callable[..., int], value: object, source: Any) -> int:
    """Dynamo lists the streams and events of the frame that it traces."""
    index = original(value, source)
    _hold_strongly(index, value)
    return index


@never_a_frame
def store_objects(original: Callable[..., None], *values: object) -> None:
    """Compiled code lists them again before each graph, in place of the last list."""
    original(*values)
    for index, value in enumerate(values):
        _hold_strongly(index, value)


def describe_guard(
    original: Callable[..., None], guard: Any, kind: str, cls: Any, code: Any, reference: Any
) -> None:
    """A guard refers to the object that it was made from, but only for export."""
    if reference is not None and _is_stream_or_event(reference()):
        reference = None
    original(guard, kind, cls, code, reference)


def guard_identity(original: Callable[..., int], guards: Any, value: object, name: str) -> int:
    """Nothing can tell the guard that the object is gone, so it has to stay."""
    if not _is_stream_or_event(value):
        return original(guards, value, name)
    _guarded_by_identity[id(value)] = value
    return id(value)


@never_a_frame
def _hold_strongly(index: int, value: object) -> None:
    if _is_stream_or_event(value):
        index_to_external_object_weakref[index] = lambda: value  # type: ignore[call-overload]


@never_a_frame
def _is_stream_or_event(value: object) -> bool:
    return issubclass(type(value), (torch.Stream, torch.Event))
