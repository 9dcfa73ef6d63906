"""`hotpass.compile`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from hotpass._budget import parse_budget
from hotpass._capture.frames import capture, never_a_frame
from hotpass._executors import Executor, parse_executors
from hotpass._options import Settings, check_options
from hotpass._support.history import History

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def compile(
    target: Target,
    /,
    *,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    check: bool = ...,
    memory_budget: int | str | None = ...,
    max_shapes: Mapping[str, Sequence[int]] | None = ...,
    executors: Sequence[Executor | str] | None = ...,
    mode: str | None = ...,
    options: Mapping[str, object] | None = ...,
) -> Target: ...
@overload
def compile(
    *,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    check: bool = ...,
    memory_budget: int | str | None = ...,
    max_shapes: Mapping[str, Sequence[int]] | None = ...,
    executors: Sequence[Executor | str] | None = ...,
    mode: str | None = ...,
    options: Mapping[str, object] | None = ...,
) -> Callable[[Target], Target]: ...
def compile(
    target: Any = ...,
    /,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    check: bool = False,
    memory_budget: int | str | None = None,
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    executors: Sequence[Executor | str] | None = None,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Any:
    """Compiles a module or a function, on its first call.

    A module is changed in place and returned. With no target, returns a decorator.

    Args:
        fullgraph: Raise `CompileError` at a graph break, instead of running that part eagerly.
        dynamic: Which sizes may change without compiling again. By default, the batch and the
            length. `True` means all of them, and `False` none.
        check: Also run the first steps of each graph eagerly, and raise if the results disagree.
        memory_budget: The most that a step may hold on its device: bytes, or text like "20GiB".
            Activations are recomputed, the cheapest first, until it fits.
        max_shapes: The largest shape of each input, by name, for the budget to plan for.
        executors: Who is offered each operator first: your own, from `hotpass.executor`, and the
            built-in ones by name. Those not named follow, unless the list ends with "aten".
        mode: As for `torch.compile`. Accepted, and has no effect.
        options: Inductor's options. Accepted, and have no effect.
    """
    check_options(mode, options)
    settings = Settings(
        fullgraph,
        dynamic,
        check,
        parse_budget(memory_budget, max_shapes),
        parse_executors(executors),
    )
    if target is ...:
        return functools.partial(_compile, settings=settings)
    return _compile(target, settings)


def _compile(target: Any, settings: Settings) -> Any:
    if isinstance(target, torch.nn.Module):
        target.forward = CompiledForward(target, settings)
        return target
    if isinstance(target, type):
        raise TypeError(f"hotpass.compile takes an instance, not the class {target.__name__}")
    if not callable(target):
        kind = type(target).__name__
        raise TypeError(f"hotpass.compile takes a module or a function, not {kind}")
    return capture(target, settings)


class CompiledForward:
    """The `forward` of a compiled module. A copy of it belongs to the copy of the module."""

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        own = vars(module).get("forward")
        self.__self__ = module
        self._settings = settings
        # Whatever had already been put in place of the class's method.
        self._override: Any = own._override if isinstance(own, CompiledForward) else own
        self._source: Any = None  # the function that `_compiled` was made from
        self._compiled: Any = None

    @never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as a part of something larger
            if self._override is not None:
                return self._override(*args, **kwargs)
            return type(self.__self__).forward(self.__self__, *args, **kwargs)
        eager = self._eager()
        if eager != self._source:
            self._compiled, self._source = capture(eager, self._settings), eager
        return self._compiled(*args, **kwargs)

    @never_a_frame
    def _eager(self) -> Any:
        if self._override is not None:
            return self._override
        return type(self.__self__).forward.__get__(self.__self__)

    @property
    def _hotpass_history(self) -> History:
        return getattr(self._compiled, "_hotpass_history", None) or History()

    @property
    def __wrapped__(self) -> Any:
        """For libraries that take their own decorators off a `forward`, as Accelerate does."""
        return self._eager()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._eager())

    @property
    def __name__(self) -> str:
        return "forward"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None, "_compiled": None}
