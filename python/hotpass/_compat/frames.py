"""Tells Dynamo to leave a function alone. This works even where compiling is off."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def never_a_frame(function: Function) -> Function:
    """Keeps Dynamo from compiling `function` on its own. It may still be traced into a caller."""
    with contextlib.suppress(ImportError, AttributeError):  # the probe reports it
        from torch._C._dynamo.eval_frame import (
            _FrameAction,
            _FrameExecStrategy,
            set_code_exec_strategy,
        )

        strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
        set_code_exec_strategy(function.__code__, strategy)
    return function
