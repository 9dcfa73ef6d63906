"""Finds the histories behind a compiled module or function."""

import inspect

import torch
from torch._dynamo.eval_frame import OptimizedModule

from hotpass import _history


def histories_of(compiled: object) -> list[_history.History]:
    """Raises unless something in `compiled` is compiled."""
    if isinstance(compiled, torch.nn.Module):
        found = [_of_module(module) for module in compiled.modules()]
    elif callable(compiled):
        found = [_of_function(compiled)]
    else:
        kind = type(compiled).__name__
        raise TypeError(f"hotpass.explain takes a compiled module or function, not {kind}")
    if histories := list(dict.fromkeys(filter(None, found))):
        return histories
    name = getattr(compiled, "__name__", type(compiled).__name__)
    raise ValueError(f"{name} is not compiled; pass what hotpass.compile or torch.compile returned")


def _of_module(module: torch.nn.Module) -> _history.History | None:
    if isinstance(module, OptimizedModule) or module._compiled_call_impl is not None:
        return _history.through_backend
    return _of_function(module.forward)


def _of_function(function: object) -> _history.History | None:
    """Looks through decorators, such as the one with which Accelerate turns autocast on."""
    marks = ("_hotpass_history", "_torchdynamo_orig_callable")
    inner = inspect.unwrap(function, stop=lambda f: any(hasattr(f, m) for m in marks))  # type: ignore[arg-type]
    is_dynamos = hasattr(inner, "_torchdynamo_orig_callable") and not hasattr(
        inner, "_torchdynamo_disable"
    )
    return getattr(inner, "_hotpass_history", _history.through_backend if is_dynamos else None)
