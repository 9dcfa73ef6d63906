"""Traces Hotpass's routing in place of the ways in which transformers runs its experts.

One of those loops over the experts that got a token, which no graph can hold. The others hide
from the core that their indices are a permutation.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserFunctionVariable, VariableTracker

from hotpass._ops.routing import run_experts

_INTERFACE = "transformers.integrations.moe"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Takes over where the module's `forward` calls the implementation that is configured."""
    is_dispatch = tx.f_code.co_name == "forward" and tx.f_globals.get("__name__") == _INTERFACE
    if is_dispatch and args and isinstance(args[0], VariableTracker):
        callee: Any = getattr(function, "fn", None)
        if _is_stock(callee, getattr(args[0].realize(), "value", None)):
            given = inspect.signature(callee).bind(*args, **kwargs).args
            if len(given) == 4:
                return UserFunctionVariable(run_experts).call_function(tx, list(given), {})  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """In the auxiliary loss, `bincount` would wait for the GPU to learn a size that is known."""
    if (
        function.value is torch.bincount
        and tx.f_code.co_name == "load_balancing_loss_func"
        and tx.f_globals.get("__name__", "").startswith("transformers.models.")
        and (len(args), list(kwargs)) == (1, ["minlength"])
    ):
        return UserFunctionVariable(_count_choices).call_function(tx, args, kwargs)  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def _count_choices(ids: torch.Tensor, minlength: int) -> torch.Tensor:
    return (ids[:, None] == torch.arange(minlength, device=ids.device)).sum(0)


def _is_stock(callee: Any, module: Any) -> bool:
    if not isinstance(module, torch.nn.Module) or not hasattr(module.forward, "__wrapped__"):
        return False
    moe = sys.modules[_INTERFACE]
    stock = (
        module.forward.__wrapped__,
        moe.grouped_mm_experts_forward,
        moe.batched_mm_experts_forward,
    )
    interface = inspect.getclosurevars(type(module).forward).nonlocals.get("experts_interface")
    return (
        callee in stock
        and interface is moe.ALL_EXPERTS_FUNCTIONS  # and not that of quantised experts
        and all(type(p) is torch.nn.Parameter and p.dtype in _FLOATS for p in module.parameters())
    )
