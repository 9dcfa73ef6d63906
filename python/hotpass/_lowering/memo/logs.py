"""Skips text that torch's tracers prepare for their logs even when those are off."""

import logging
from collections.abc import Callable
from typing import Any

from torch._logging._internal import log_state, trace_log


def only_if_logging(original: Callable[..., Any], *args: Any) -> Any:
    """Takes the place of a function that makes such text: by tokenizing a file, for one."""
    return original(*args) if _is_logging() else None


def _is_logging() -> bool:
    is_traced = any(getattr(handler, "root_dir", True) for handler in trace_log.handlers)
    is_verbose = logging.getLogger("torch._dynamo").isEnabledFor(logging.INFO)
    return bool(is_traced or is_verbose or log_state.artifact_names)
