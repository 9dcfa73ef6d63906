"""Spares transformers' classifiers a second compile.

Their first call with labels sets `config.problem_type`, which would fail the guard that it is
None. So the value is set for real, and the frame is traced again from its start.
"""

import itertools
import os
import re
import sys
from collections.abc import Iterable
from traceback import FrameSummary
from typing import Any

from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._guards import TracingContext

_NAME = "problem_type"
_ACCESSOR = re.compile(r"__\w*[gs]etattr\w*__")


def note_store(side_effects: Any, variable: Any, name: str, value: Any, *_: Any) -> None:
    """Is told of each write to an attribute, before Dynamo traces it."""
    configs = sys.modules.get("transformers.configuration_utils")
    if name != _NAME or configs is None or variable.source is None:
        return
    config = getattr(variable, "value", None)
    if not isinstance(config, configs.PreTrainedConfig) or config.problem_type is not None:
        return
    if side_effects.has_pending_mutation_of_attr(variable, name) or not value.is_python_constant():
        return
    # Code that has read it earlier in the frame must find None there.
    writer = _caller(TracingContext.extract_stack())
    guards = side_effects.output_graph_weakref().guards
    readers = {_caller(guard.user_stack or ()) for guard in guards if _NAME in guard.name}
    folder = os.path.dirname(str(configs.__file__)) + os.sep
    if readers == {writer} and writer[0].startswith(folder) and value.as_python_constant():
        config.problem_type = value.as_python_constant()
        raise UnspecializeRestartAnalysis(restart_reason="the model has chosen its loss")


def _caller(stack: Iterable[FrameSummary]) -> tuple[str, str]:
    """The file and name of the function that accesses the attribute."""
    outer = itertools.takewhile(lambda frame: not _ACCESSOR.fullmatch(frame.name), stack)
    frames = [(frame.filename, frame.name) for frame in outer]
    return frames[-1] if frames else ("", "")
