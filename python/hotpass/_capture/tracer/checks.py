"""Traces `torch._check_tensor_all`, with which the multimodal models of transformers check inputs.

As one call in the graph, it makes a symbol that torch 2.11 then loses track of.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserFunctionVariable


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch._check_tensor_all and len(args) == 1 and not kwargs:
        return UserFunctionVariable(_check_all).call_function(tx, args, kwargs)  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def _check_all(condition: torch.Tensor) -> None:
    torch._check(condition.logical_not().sum().item() == 0)  # 2.11 would drop a check of a bool
