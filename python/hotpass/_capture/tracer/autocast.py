"""Makes the casts of autocast that torch's trace leaves out."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from hotpass._compat.nodes import example


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """On a GPU, autocast resizes in float32. Torch's trace of `interpolate` bypasses it."""
    if function.value is functional.interpolate and torch.is_autocast_enabled("cuda"):
        names = inspect.signature(functional.interpolate).bind(*args, **kwargs).arguments
        mode = names["mode"].as_python_constant() if "mode" in names else "nearest"
        if _is_widened(example(names["input"].as_proxy().node), mode):
            names["input"] = names["input"].call_method(tx, "float", [], {})
            args, kwargs = [names.pop("input")], dict(names)
    return original(function, tx, args, kwargs)


def _is_widened(x: torch.Tensor, mode: str) -> bool:
    # These two are then written in Python, and reach no operator that autocast knows.
    is_indexing = mode in ("bilinear", "trilinear") and torch.are_deterministic_algorithms_enabled()
    return (
        x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and mode != "area"
        and not is_indexing
    )
