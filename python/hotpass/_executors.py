"""Executors: who may run an operator, and in which order they are asked."""

import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from hotpass._lowering.claims import Claim, overloads_of

BuiltIn = Literal["attention", "matmul", "fusion", "aten"]
BUILT_IN: tuple[BuiltIn, ...] = ("attention", "matmul", "fusion")
LAST: BuiltIn = "aten"


class Executor:
    """A function of the user's that replaces an operator. It can still be called as it was."""

    def __init__(self, claim: Claim) -> None:
        functools.update_wrapper(self, claim.kernel, updated=())
        self._claim = claim

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._claim.kernel(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<hotpass executor {self._claim.name}>"

    def __reduce__(self) -> str:
        return getattr(self, "__qualname__", self._claim.name)  # by name, as a function is pickled


def executor(
    operator: object, /, *, when: Callable[..., object] | None = None
) -> Callable[[Callable[..., Any]], Executor]:
    """A decorator that makes a kernel of yours an executor, for `compile(executors=[...])`.

    Args:
        operator: What it computes, such as `torch.ops.aten.gelu`. It is called as that is.
        when: Is asked while compiling whether the kernel takes a call. It gets the call's
            arguments, with tensors that have sizes, dtypes and devices, but no data.
    """
    overloads = overloads_of(operator)
    if when is not None and not callable(when):
        raise TypeError(f"when must be a function, not {type(when).__name__}")

    def register(kernel: Callable[..., Any]) -> Executor:
        if not callable(kernel):
            raise TypeError(f"an executor is made of a function, not {type(kernel).__name__}")
        name = getattr(kernel, "__name__", type(kernel).__name__)
        if name in (*BUILT_IN, LAST):
            raise ValueError(f"{name!r} is the name of a built-in executor; rename the function")
        return Executor(Claim(name, overloads, kernel, when))

    return register


def parse_executors(executors: object) -> tuple[Executor | BuiltIn, ...]:
    """All that come before ATen, in order. The built-in ones that are not named come last."""
    if executors is None:
        return BUILT_IN
    if isinstance(executors, str) or not isinstance(executors, Sequence):
        raise TypeError(f"executors must be a list, not {type(executors).__name__}")
    names = (*BUILT_IN, LAST)
    for entry in executors:
        if not isinstance(entry, Executor | str):
            raise TypeError(f"{entry!r} is not an executor; decorate it with hotpass.executor")
        if isinstance(entry, str) and entry not in names:
            (nearest,) = difflib.get_close_matches(entry, names, n=1, cutoff=0)
            raise ValueError(f"unknown executor {entry!r}; did you mean {nearest!r}?")
    if LAST in executors[:-1]:
        raise ValueError(f"{LAST!r} takes every operator, so no executor can come after it")
    order = list(dict.fromkeys([*executors, *names]))
    return tuple(order[: order.index(LAST)])


def claims_of(order: Sequence[Executor | BuiltIn]) -> tuple[Claim | str, ...]:
    return tuple(entry if isinstance(entry, str) else entry._claim for entry in order)
