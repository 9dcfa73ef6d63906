"""Lets transformers collect router logits, attentions and hidden states without a graph break.

The first call that asks for them adds hooks to the model, under a lock that Dynamo cannot trace.
So the hooks are added for real, and the frame is traced again.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import UnspecializeRestartAnalysis

_MODULE = "transformers.utils.output_capturing"
_MARK = "_output_capturing_hooks_installed"


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    callee: Any = getattr(function, "fn", None)
    if _installs_hooks(callee) and len(args) == 1 and args[0].source is not None:
        model = args[0].realize().value
        if not getattr(model, _MARK, False):
            callee(model)
            if getattr(model, _MARK, False):
                raise UnspecializeRestartAnalysis(restart_reason="the model has new hooks")
    return original(function, tx, args, kwargs)


def _installs_hooks(callee: Any) -> bool:
    """Whether it is the library's own function, and not a wrapper that has taken its name."""
    code = getattr(callee, "__code__", None)
    if code is None or code.co_name != "maybe_install_capturing_hooks":
        return False
    return bool(code.co_filename == getattr(sys.modules.get(_MODULE), "__file__", None))
