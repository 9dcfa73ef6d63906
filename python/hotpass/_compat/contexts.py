"""Tells one `torch.compile` call from another, which torch does not do for a backend.

Each call makes a context object. The function that Dynamo puts around the user's has it as `self`.
"""

import sys
import types


def running_context() -> object | None:
    """That of the innermost compiled function that this thread is in."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not _is_wrapper(frame.f_code):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def context_of(function: object) -> object | None:
    if not (isinstance(function, types.FunctionType) and _is_wrapper(function.__code__)):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["self"].cell_contents


def _is_wrapper(code: types.CodeType) -> bool:
    return code.co_name == "compile_wrapper" and "self" in code.co_freevars
