"""What Hotpass adds to Dynamo's tracer.

Dynamo has no hooks for these, so `_compat/table/` routes some of its functions through the
modules here. That happens only in a frame that is compiled for one of Hotpass's backends.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from hotpass._compat import patches

Backend = TypeVar("Backend", bound=Callable[..., Any])

_backends: list[tuple[object, patches.Scopes]] = []


def extend_for(backend: Backend, *, shortcuts: bool = True) -> Backend:
    """Turns the extensions on for the frames that `backend` compiles."""
    _backends.append((backend, patches.OUR_FRAME if shortcuts else patches.CHECKED_FRAME))
    return backend


def scopes_for(backend: Any) -> patches.Scopes:
    """The patches that act for a backend, or for one of Dynamo's wrappers around it."""
    while backend is not None:
        for ours, scopes in _backends:
            if backend is ours:
                return scopes
        backend = (
            getattr(backend, "_torchdynamo_orig_backend", None)
            or getattr(backend, "compiler_fn", None)  # from torch.compile
        )
    return patches.OTHER_FRAME
