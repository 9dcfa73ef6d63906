"""What Hotpass raises or warns of, and what happens to code that it cannot compile."""

import os
import warnings

from hotpass._support import history
from hotpass._support.location import Line, outside_torch


class CompileError(RuntimeError):
    """Code could not be compiled, and `fullgraph=True` or `HOTPASS_STRICT=1` rules out eager."""


class BudgetError(CompileError):
    """No plan fits `memory_budget`. `least` is the smallest budget that would do, in bytes."""

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


class PartialStepError(RuntimeError):
    """A graph has failed after writes into its inputs that could not be taken back."""


class CheckError(RuntimeError):
    """Under `check=True`, compiled code gave another result than eager."""


class FallbackWarning(UserWarning):
    """Code could not be compiled, and runs eagerly."""


class BudgetWarning(UserWarning):
    """A job that has begun no longer fits `memory_budget`, and takes the least that it can."""


class RecompileWarning(UserWarning):
    """The same code keeps being compiled again."""


_warned: set[tuple[type[Warning], Line]] = set()


def warn_once(category: type[Warning], line: Line, message: str) -> None:
    """Issues a warning that points at `line`, unless one of its kind already did."""
    if (category, line) not in _warned:
        _warned.add((category, line))
        warnings.warn_explicit(message, category, line.file, line.number)


def is_strict() -> bool:
    return os.environ.get("HOTPASS_STRICT", "0") not in ("", "0")


def fall_back(line: Line, cause: BaseException, graph: str = "") -> None:
    """Reports that the code at `line` runs eagerly. In strict mode, raises instead.

    A `cause` that was raised is a failure of the compiler, and gets a reproducer. `graph` is what
    Dynamo had captured by then.
    """
    from hotpass._support import reproducer  # which loads the core
    from hotpass._support.lines import line_of_error  # which imports torch

    # Only a failure of the tracer comes with the line that is at fault.
    is_located = line_of_error(cause) == line
    line, remedy = outside_torch(line), history.current().remedy
    problem = f"Hotpass could not compile the code at {line} ({summarize(cause)})"
    saved = f". {reproducer.save(cause, graph)}" if cause.__traceback__ else ""
    saved += f". {remedy}" if remedy else ""
    if is_strict():
        raise CompileError(f"{problem}, and HOTPASS_STRICT is set{saved}") from cause
    history.note("fallback", line, summarize(cause), "code" if is_located else "")
    warn_once(FallbackWarning, line, f"{problem}, so it runs eagerly{saved}")


def summarize(error: BaseException) -> str:
    """The type of an exception and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
