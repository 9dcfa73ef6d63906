"""Recognises a model that another library has sharded, whose hooks no graph can hold."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def _under_fsdp(module: nn.Module) -> str:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
        return ""
    return (
        "FSDP runs hooks around each part that it has sharded, and no graph can hold those. Call "
        "hotpass.compile on each layer and not on the model, or shard it with hotpass.shard."
    )


# Each says what to do instead, if its library has taken over the module's call.
REMEDIES: list[Callable[[nn.Module], str]] = [_under_fsdp]


def remedy_for(frame: Any, target: Any) -> str:
    """What to do, if a frame of the compiled function `target` can reach such a module."""
    compiled = getattr(target, "__self__", None)  # whose own hooks are outside its `forward`
    named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
    roots: list[Any] = [
        x for x in (compiled, *frame.f_locals.values(), *named) if issubclass(type(x), nn.Module)
    ]
    parts = (part for root in roots if "_modules" in vars(root) for part in root.modules())
    remedies = (remedy(part) for part in parts if part is not compiled for remedy in REMEDIES)
    return next(filter(None, remedies), "")
