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

STAND_IN = "compiled_call"  # the name of a function that calls what Dynamo would not start from

_copies: weakref.WeakValueDictionary[object, types.CodeType] = weakref.WeakValueDictionary()


def entry_for(target: Callable[..., Any]) -> Callable[..., Any]:
    """A Python function or method that does what `target` does."""
    owner = target.__self__ if isinstance(target, types.MethodType) else None
    function = getattr(target, "__func__", target)
    if not isinstance(function, types.FunctionType) or _is_torch_code(function):
        return _calling(target)
    if isinstance(owner, torch.nn.Module):
        sizes = tuple(p.shape for p in owner.parameters() if not torch.nn.parameter.is_lazy(p))
        return types.MethodType(_copy(function, (type(owner), sizes)), owner)
    if owner is None and hasattr(function, "__wrapped__"):
        return _copy(function, function)
    return target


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

    call.__code__ = call.__code__.replace(co_name=STAND_IN)  # a code object of its own
    return call


def _copy(function: types.FunctionType, shared_by: object) -> types.FunctionType:
    code = _copies.setdefault((function.__code__, shared_by), function.__code__.replace())
    copy = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return copy
