"""Guards that call a Python function of ours."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource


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


def rule_out_reuse(output: Any) -> None:
    """For a guard that another layer would have to pass too, which layer reuse cannot check."""
    output.hotpass_conditions = getattr(output, "hotpass_conditions", 0) + 1
