"""`hotpass.compile`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from hotpass import _startup, pickles
from hotpass._budget import parse_budget
from hotpass._capture.modules import compile_module
from hotpass._executors import BuiltIn, Executor, parse_executors
from hotpass._options import Mode, Settings, check_options

Target = TypeVar("Target", bound=Callable[..., Any])

CompiledForward = pickles.Format1Forward  # the name that pickles of format 1 hold


@overload
def compile(
    target: Target,
    /,
    *,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    check: bool = ...,
    float8: bool = ...,
    memory_budget: int | str | None = ...,
    max_shapes: Mapping[str, Sequence[int]] | None = ...,
    executors: Sequence[Executor | BuiltIn] | None = ...,
    mode: Mode | None = ...,
    options: Mapping[str, object] | None = ...,
) -> Target: ...
@overload
def compile(
    *,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    check: bool = ...,
    float8: bool = ...,
    memory_budget: int | str | None = ...,
    max_shapes: Mapping[str, Sequence[int]] | None = ...,
    executors: Sequence[Executor | BuiltIn] | None = ...,
    mode: Mode | None = ...,
    options: Mapping[str, object] | None = ...,
) -> Callable[[Target], Target]: ...
def compile(
    target: Any = ...,
    /,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    check: bool = False,
    float8: bool = False,
    memory_budget: int | str | None = None,
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    executors: Sequence[Executor | BuiltIn] | None = None,
    mode: Mode | None = None,
    options: Mapping[str, object] | None = None,
) -> Any:
    """Compiles a module or a function, on its first call.

    A module is changed in place and returned. With no target, returns a decorator.

    Args:
        fullgraph: Raise `CompileError` at a graph break, instead of running that part eagerly.
        dynamic: Which sizes may change without compiling again. By default, the batch and the
            length. `True` means all of them, and `False` none.
        check: Also run the first steps of each graph eagerly, and raise if the results disagree.
        float8: Run the GEMMs that gain by it in FP8, which changes the numbers. It needs a GPU of
            compute capability 8.9 or later, and is emulated on a CPU.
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
        float8,
    )
    if target is ...:
        return functools.partial(_compile, settings=settings)
    return _compile(target, settings)


def _compile(target: Any, settings: Settings) -> Any:
    if isinstance(target, type):
        raise TypeError(f"hotpass.compile takes an instance, not the class {target.__name__}")
    if not callable(target):
        kind = type(target).__name__
        raise TypeError(f"hotpass.compile takes a module or a function, not {kind}")
    can_compile = _startup.start()
    if isinstance(target, torch.nn.Module):
        compile_module(target, settings)
    elif can_compile:
        from hotpass._capture.frames import capture

        return capture(target, settings)
    return target
