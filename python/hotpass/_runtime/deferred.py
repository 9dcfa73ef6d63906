"""Calls a hook with a gradient that is computed only if the hook reads it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def call_with_deferred(
    hook: Callable[[torch.Tensor], torch.Tensor | None], compute: Callable[[], torch.Tensor]
) -> torch.Tensor | None:
    """The gradient after the hook, or None if the hook has neither read, kept nor replaced it."""
    values: list[torch.Tensor] = []

    def computed() -> torch.Tensor:
        values.append(compute())
        return values[0]

    with torch._C._DisableTorchDispatch():  # a mode would make a plain tensor of it
        argument = _Deferred()
    vars(argument)["compute"] = computed
    result = hook(argument)
    result, kept = None if result is argument else result, weakref.ref(argument)
    del argument
    _fill(kept())
    return values[0] if result is None and values else result


class _Deferred(torch.Tensor):
    """Turns into a plain tensor with its value on first use."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            _fill(value)
        return func(*args, **(kwargs or {}))


def _fill(value: Any) -> None:
    if type(value) is _Deferred:
        gradient = vars(value)["compute"]()
        del vars(value)["compute"]
        value.__class__ = torch.Tensor  # type: ignore[assignment]
        value.data = gradient
