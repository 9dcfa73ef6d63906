"""Hotpass, a compiler for PyTorch training."""

from typing import TYPE_CHECKING, Any

from hotpass import _collector, _transformers
from hotpass._errors import (
    BudgetError,
    BudgetWarning,
    CheckError,
    CompileError,
    FallbackWarning,
    RecompileWarning,
)

if TYPE_CHECKING:
    from hotpass._api import compile
    from hotpass._executors import executor
    from hotpass._report import explain
    from hotpass._shard import shard

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "BudgetWarning",
    "CheckError",
    "CompileError",
    "FallbackWarning",
    "RecompileWarning",
    "__version__",
    "compile",
    "executor",
    "explain",
    "shard",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which the command line should not have to spend.
    if name == "compile":
        with _collector.no_collection():
            from hotpass._api import compile

        return compile
    if name == "executor":
        from hotpass._executors import executor

        return executor
    if name == "explain":
        from hotpass._report import explain

        return explain
    if name == "moe":
        import hotpass.moe

        return hotpass.moe
    if name == "shard":
        from hotpass._shard import shard

        return shard
    raise AttributeError(f"module 'hotpass' has no attribute {name!r}")


_transformers.register_experts()
