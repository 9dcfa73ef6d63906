"""Lets `flex_attention` train on a CPU, where torch has no backward for it and we have."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ConstantVariable


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    code = function.get_code()
    is_check = code.co_name == "_validate_device" and code.co_filename.endswith("flex_attention.py")
    if is_check and args[0].as_proxy().node.meta["example_value"].is_cpu:
        return ConstantVariable.create(None)
    return original(function, tx, args, kwargs)
