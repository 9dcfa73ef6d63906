"""Finds the histories behind a compiled module or function."""

import inspect
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule

from hotpass._compat.contexts import context_of
from hotpass._support import history


def histories_of(compiled: object) -> list[history.History]:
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


def _of_module(module: torch.nn.Module) -> history.History | None:
    if isinstance(module, OptimizedModule):
        return history.of_context(module.dynamo_ctx)
    return _of_function(module._compiled_call_impl) or _of_function(module.forward)


def _of_function(function: Any) -> history.History | None:
    """Looks through decorators, such as one with which a library turns autocast on."""

    def own(layer: object) -> history.History | None:
        context = context_of(getattr(layer, "__func__", layer))
        dynamos = None if context is None else history.of_context(context)
        return getattr(layer, "_hotpass_history", dynamos)

    return own(inspect.unwrap(function, stop=own))
