"""Guards that Dynamo lacks."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import (
    GlobalSource,
    GlobalStateSource,
    is_from_global_source,
    is_from_local_source,
)
from torch._dynamo.symbolic_convert import InstructionTranslator


def guard_that(holds: Callable[..., bool], sources: Sequence[str], description: str) -> None:
    """Has the frame's graph run only if `holds` is true of the values at `sources`.

    It is asked after all other guards have passed, so their types and sizes are as traced.
    """

    def build(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___holds({', '.join(sources)})"],
            [description],
            {**_get_closure_vars(), "___holds": holds},
        )

    install_guard(GlobalStateSource().make_guard(build))


def guard_same_object(original: Callable[..., Any], source: Any, known_as: Any) -> Any:
    """Dynamo takes an argument that is also a global for that global, and has no guard on it."""
    guard, both = original(source, known_as), (source, known_as)
    if guard or known_as is None or any(map(_is_stale_module, both)):
        return guard
    is_mixed = any(map(is_from_local_source, both)) and any(map(is_from_global_source, both))
    return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=known_as) if is_mixed else None


def _is_stale_module(source: Any) -> bool:
    """Dynamo's own name for a module stays with the first one that was imported by that name."""
    if type(source) is not GlobalSource or not source.global_name.startswith("__import_"):
        return False
    module: Any = InstructionTranslator.current_tx().output.global_scope[source.global_name]
    return sys.modules.get(module.__name__) is not module


def rule_out_reuse(output: Any) -> None:
    """For a guard that another layer would have to pass too, which layer reuse cannot check."""
    output.hotpass_conditions = getattr(output, "hotpass_conditions", 0) + 1
