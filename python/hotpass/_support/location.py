"""A place in a program, and whose code is there."""

import functools
import inspect
import os
import sys
import sysconfig
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INSTALLED = {"site-packages", "dist-packages"}


class Line(NamedTuple):
    """A line of source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@functools.cache
def internal_folders() -> tuple[str, ...]:
    """Those of torch and of Hotpass. A line in them tells a user nothing."""
    import torch

    return os.path.dirname(torch.__file__) + os.sep, _PACKAGE + os.sep


def is_internal(file: str) -> bool:
    return file.startswith((*internal_folders(), "<unknown>", "<eval_with_key>"))


def is_editable(file: str) -> bool:
    """Whether it is the user's own code, as opposed to Python's or an installed library's."""
    is_standard = file.startswith(sysconfig.get_path("stdlib") + os.sep)
    is_installed = not _INSTALLED.isdisjoint(file.split(os.sep))
    return bool(file) and not (is_standard or is_installed or is_internal(file))


def outside_torch(line: Line) -> Line:
    """`line`, or if that is inside torch or Hotpass, the line that has called into them."""
    frame = inspect.currentframe() if is_internal(line.file) else None
    standard = {
        getattr(sys.modules.get(name), "__file__", "") for name in ("contextlib", "threading")
    }
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_internal(file) and file not in standard:
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return line
