"""Keeps draws from Python's `random` fresh.

Dynamo runs most methods of a `random.Random` while it traces, on a copy, and compiles the outcome
in. That is right only for a generator that the frame itself has made from a constant seed.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import user_defined

from hotpass._capture.tracer.breaks import break_graph

_SCALAR_DRAWS = ("random", "randint", "randrange", "uniform")
_DRAWS_AT_RUN_TIME = hasattr(user_defined, "RandomCallOnSource")


def call_method(
    original: Callable[..., Any], generator: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    if generator.source is None:
        is_exact = name != "seed" or _is_seed(args)
    else:
        is_exact = name in _SCALAR_DRAWS and _DRAWS_AT_RUN_TIME
    if not is_exact:
        break_graph(f"A call of random.{name}", "It has to draw anew on each call.")
    return original(generator, tx, name, args, kwargs)


def construct(original: Callable[..., Any], cls: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not _is_seed(args):
        break_graph("A random.Random with no fixed seed", "It has to draw anew on each call.")
    return original(cls, tx, args, kwargs)


def _is_seed(args: Any) -> bool:
    return bool(args) and args[0].is_python_constant() and args[0].as_python_constant() is not None
