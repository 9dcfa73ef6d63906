"""Spares torch's tracers from working out the same thing twice. Nothing here changes a graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode

from hotpass._lowering.memo import fakes, sizes

_REPLACED: list[tuple[type, str, Callable[..., Any]]] = [
    (FakeTensorMode, "dispatch", fakes.dispatch),
    (SymNode, "wrap_int", sizes.wrap_int),
    *((SymNode, f"_{name}", sizes.binary) for name in sizes.BINARY),
]


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Is entered under Dynamo's lock. What is remembered lives and dies with a `ShapeEnv`."""
    with contextlib.ExitStack() as at_end:
        for owner, name, replacement in _REPLACED:
            original = getattr(owner, name)
            if getattr(original, "replacement", None) is not replacement:
                setattr(owner, name, _method(replacement, original))
                at_end.callback(setattr, owner, name, original)
        yield


@functools.cache
def _method(replacement: Callable[..., Any], original: Callable[..., Any]) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(method)["replacement"] = replacement
    return method
