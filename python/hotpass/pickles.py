"""How a compiled module is pickled: as a call of `restore_forward`, whose name will not change.

Beside the module and the user's own functions, its arguments are a format number and plain values.
"""

import copyreg
from typing import Any

from torch import nn

from hotpass import _startup
from hotpass._budget import Budget
from hotpass._capture.modules import CompiledForward
from hotpass._options import Settings

__all__ = ["FORMAT", "restore_forward"]

FORMAT = 2


def restore_forward(format: int, module: nn.Module, values: dict[str, Any]) -> CompiledForward:
    """The `forward` of a module that is being unpickled, and may have no attributes yet."""
    if format != FORMAT:
        raise ValueError(
            f"this module was saved in format {format}, and this Hotpass reads up to format "
            f"{FORMAT}; upgrade Hotpass"
        )
    _startup.start()
    budget = values["memory_budget"] and Budget(values["memory_budget"], values["max_shapes"])
    settings = Settings(
        values["fullgraph"],
        values["dynamic"],
        values["check"],
        budget,
        values["executors"],
        values.get("float8", False),
    )
    return CompiledForward(module, settings, values["forward"])


def _plain_values(settings: Settings, override: object) -> dict[str, Any]:
    return {
        "fullgraph": settings.fullgraph,
        "dynamic": settings.dynamic,
        "check": settings.check,
        "memory_budget": settings.budget and settings.budget.bytes,
        "max_shapes": settings.budget and settings.budget.shapes,
        "executors": settings.executors,  # the user's own are pickled by name, as functions are
        "float8": settings.float8,
        "forward": override,
    }


def _reduce(forward: CompiledForward) -> tuple[Any, ...]:
    values = _plain_values(forward._settings, forward._override)
    return restore_forward, (FORMAT, forward.__self__, values)


class Format1Forward:
    """Format 1 held the attributes of `_api.CompiledForward`, `Settings` and `Budget`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = _plain_values(state["_settings"], state["_override"])
        restored: Any = restore_forward(FORMAT, state["__self__"], values)
        self.__dict__, self.__class__ = vars(restored), type(restored)


copyreg.pickle(CompiledForward, _reduce)
