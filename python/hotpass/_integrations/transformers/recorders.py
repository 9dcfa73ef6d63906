"""Lets transformers collect router logits, attentions and hidden states without a graph break.

The first call that asks for them adds hooks to the model, under a lock that Dynamo cannot trace.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import RestartAnalysis


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    callee = getattr(function, "fn", None)
    name = (getattr(callee, "__module__", ""), getattr(callee, "__name__", ""))
    if callee and name == ("transformers.utils.output_capturing", "maybe_install_capturing_hooks"):
        model = args[0].realize().value
        if not getattr(model, "_output_capturing_hooks_installed", False):
            callee(model)
            if getattr(model, "_output_capturing_hooks_installed", False):
                raise RestartAnalysis(restart_reason="the model has new hooks")
    return original(function, tx, args, kwargs)
