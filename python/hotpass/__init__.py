"""Hotpass, a compiler for PyTorch training."""

from typing import TYPE_CHECKING, Any

from hotpass import _startup
from hotpass._compat import table
from hotpass._compat.features import CompatibilityWarning
from hotpass._integrations.transformers import registration
from hotpass._support import collector
from hotpass._support.errors import (
    BudgetError,
    BudgetWarning,
    CheckError,
    CompileError,
    FallbackWarning,
    PartialStepError,
    RecompileWarning,
)
from hotpass._version import __version__

if TYPE_CHECKING:
    from hotpass._api import compile
    from hotpass._distributed.api import shard
    from hotpass._executors import executor
    from hotpass._report import explain

__all__ = [
    "BudgetError",
    "BudgetWarning",
    "CheckError",
    "CompatibilityWarning",
    "CompileError",
    "FallbackWarning",
    "PartialStepError",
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
        with collector.no_collection():
            from hotpass._api import compile

        return compile
    if name == "executor":
        from hotpass._executors import executor

        return executor
    if name == "explain":
        _startup.require(table.REPORT)
        from hotpass._report import explain

        return explain
    if name == "lightning":
        import hotpass.lightning

        return hotpass.lightning
    if name == "moe":
        import hotpass.moe

        return hotpass.moe
    if name == "recurrence":
        import hotpass.recurrence

        return hotpass.recurrence
    if name == "shard":
        _startup.require(table.SHARDING)
        from hotpass._distributed.api import shard
        from hotpass._integrations.sharding import install

        install()
        return shard
    raise AttributeError(f"module 'hotpass' has no attribute {name!r}")


registration.register_experts()
