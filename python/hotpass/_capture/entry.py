"""Chooses the code object that a compiled function starts from.

Dynamo keeps compiled code, and counts recompiles, on the code object. One that many unrelated
models share, such as a decorator's, would soon reach the limit. One that nothing shares would have
each layer compiled again when a model is compiled layer by layer.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules

from hotpass._compat.frames import never_a_frame

CALLER_NAME = "compiled_call"  # of a wrapper around what Dynamo would not start from

_copies: weakref.WeakValueDictionary[object, types.CodeType] = weakref.WeakValueDictionary()


class Entry:
    """Has as `function` a Python function or method that does what `target` does."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.function = target
        self._original: Any = None  # of which `function` is a copy, if it is one
        owner = target.__self__ if isinstance(target, types.MethodType) else None
        function = getattr(target, "__func__", target)
        if not isinstance(function, types.FunctionType) or _is_torch_code(function):
            self.function = _calling(target)
        elif isinstance(owner, torch.nn.Module):
            sizes = tuple(p.shape for p in owner.parameters() if not torch.nn.parameter.is_lazy(p))
            self.function = types.MethodType(self._copy_of(function, (type(owner), sizes)), owner)
        elif owner is None and hasattr(function, "__wrapped__"):
            self.function = self._copy_of(function, function)

    @property
    def shared_code(self) -> types.CodeType | None:
        """The code object that entries for equal modules use too, for as long as it lives."""
        return self._original and self._copy.__code__

    @never_a_frame
    def follow_edits(self) -> None:
        """Passes new code or defaults, as reloaders set them, on to the copy."""
        original = self._original
        if original is not None and not (
            original.__code__ is self._code
            and original.__defaults__ is self._copy.__defaults__
            and original.__kwdefaults__ is self._copy.__kwdefaults__
        ):
            self._update()

    def _copy_of(self, function: types.FunctionType, shared_by: object) -> types.FunctionType:
        self._original, self._shared_by = function, shared_by
        self._copy = types.FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
        functools.update_wrapper(self._copy, function)
        self._update()
        return self._copy

    @torch.compiler.disable
    def _update(self) -> None:
        code = self._code = self._original.__code__
        self._copy.__code__ = _copies.setdefault((code, self._shared_by), code.replace())
        self._copy.__defaults__ = self._original.__defaults__
        self._copy.__kwdefaults__ = self._original.__kwdefaults__


def _is_torch_code(function: types.FunctionType) -> bool:
    """Whether Dynamo would decline to start from this function, or unwrap it."""
    return (
        trace_rules.check(function)
        or trace_rules.check(function.__code__)
        or hasattr(function, "_torchdynamo_orig_callable")
    )


def _calling(target: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=CALLER_NAME)  # a code object of its own
    return call
