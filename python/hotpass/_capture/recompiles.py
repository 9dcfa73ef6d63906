"""Says why a frame is compiled again, and notices when one value causes that over and over."""

import collections
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from hotpass._capture.source_names import readable
from hotpass._support import history
from hotpass._support.errors import RecompileWarning, warn_once
from hotpass._support.lines import line_of_trace
from hotpass._support.location import Line, outside_torch

# Training, evaluation and a size of 1 each take a compile of their own. More is a pattern.
_TOLERATED = 3

# Dynamo describes a guard by its code, after the number of the compile.
_FRAME_ID = re.compile(r"^\d+/\d+(_\d+)?: ")
_NUMBER = re.compile(r"(?<![\w\[])-?\d[\d.e+-]*|(?<=== )'.*'")
_SHORT_LOCATION = re.compile(r"# (\S+):(\d+) in ")
_MODE = "GLOBAL_STATE changed: "
_SHAPE = re.compile(r"\.(size|stride)\(\)\[|^tensor .* (size|stride|rank) mismatch")
_SWITCH = re.compile(r"(==|is|is not) (True|False|None)$")

# The guards that keep no state, and so can be run on their own.
_STATELESS = {
    *("TYPE_MATCH", "ID_MATCH", "EQUALS_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH"),
    *("NOT_NONE", "LENGTH_CHECK", "DICT_LENGTH", "TENSOR_MATCH", "LAMBDA_GUARD"),
}


class _Latest(threading.local):
    failure: tuple[int, str] | None = None  # the id of the frame's code, and Dynamo's report


_latest = _Latest()


def nearest_first(
    original: Callable[..., list[str]], entries: Any, frame: Any, *args: Any, **kwargs: Any
) -> list[str]:
    """Takes the place of Dynamo's list of the first guard that fails in each compiled variant.

    Most of those say only that the variant is for evaluation, say. The cause of this compile is
    what sets the call apart from the variant that it is most like.
    """
    reasons = original(entries, frame, *args, **kwargs)
    variants = _as_list(entries)
    if len(reasons) == len(variants) > 1:
        values: dict[str, Any] = {}

        def distance(index: int) -> tuple[bool, int, bool]:
            guard = _guard(reasons[index])
            failures = _count_failures(variants[index].guard_manager, frame.f_locals, values)
            return guard.startswith(_MODE), failures, bool(_SWITCH.search(guard))

        reasons = [reasons[index] for index in sorted(range(len(reasons)), key=distance)]
    _latest.failure = (id(frame.f_code), reasons[0]) if reasons else None
    return reasons


def _as_list(entries: Any) -> list[Any]:
    """Torch 2.11 links them."""
    if entries is None or isinstance(entries, list):
        return entries or []
    return [entries, *_as_list(entries.next)]


def _count_failures(guards: Any, variables: dict[str, Any], values: dict[str, Any]) -> int:
    """How many of the values that a variant guards on differ. `values` keeps them by name."""
    if not hasattr(guards, "root") or not getattr(guards, "global_scope", None):
        return len(variables) + 1000  # Dynamo has retired it
    scope = {**guards.closure_vars, "L": variables, "G": guards.global_scope["G"]}

    def count(manager: Any) -> int:
        try:
            source = manager.get_source()
            if source not in values:
                values[source] = eval(source, scope)
            leaves = (g for g in manager.get_leaf_guards() if type(g).__name__ in _STATELESS)
            if not all(leaf(values[source]) for leaf in leaves):
                return 1
        except Exception:  # it is gone, or has a name that only Dynamo can read
            return 1
        children = manager.get_child_managers()
        if hasattr(manager, "get_key_value_managers"):
            children += [m for pair in manager.get_key_value_managers().values() for m in pair if m]
        return sum(map(count, children))

    return max(count(guards.root), 1)  # conditions on sizes come last, and are not counted


class Failure(NamedTuple):
    """A guard that has failed."""

    line: Line
    guard: str
    cause: history.Cause

    @staticmethod
    def of(report: str, start: Line) -> "Failure":
        """From Dynamo's report, in the frame that starts at `start`."""
        guard = _guard(report)
        if guard.startswith(_MODE):
            return Failure(start, guard.removeprefix(_MODE), "mode")
        return Failure(
            _location(report, start), guard, "shape" if _SHAPE.search(guard) else "value"
        )

    @property
    def reason(self) -> str:
        if self.cause == "mode":
            return f"torch's {self.guard} has changed"
        return f"this no longer holds: {self.guard}"


class RecompileWatch:
    """Counts the guards that cause compiles, with the values in them left out."""

    def __init__(self) -> None:
        self.last_line: Line | None = None
        self._counts: collections.Counter[tuple[int, str]] = collections.Counter()

    def frame_compiled(self, start: Line) -> None:
        """Warns if the frame that starts at `start` was compiled for a familiar reason."""
        latest, _latest.failure = _latest.failure, None
        if latest is None:
            return
        code, report = latest
        failure = Failure.of(report, start)
        if "___check_type_id" in failure.guard:  # code that several classes share
            return
        key = code, _NUMBER.sub("", failure.guard)
        self._counts[key] += 1
        if self._counts[key] > _TOLERATED:
            self.last_line = line = outside_torch(failure.line)
            remedy = history.current().remedy or history.remedy_for_recompiles(
                failure.cause, failure.line.file
            )
            warn_once(
                RecompileWarning,
                line,
                f"Hotpass keeps compiling the code at {line} again, each time because "
                f"{failure.reason}. {remedy}".rstrip(),
            )


def _guard(report: str) -> str:
    return readable(_FRAME_ID.sub("", report).partition("\n")[0].partition("  #")[0].strip())


def _location(report: str, start: Line) -> Line:
    """The line that made the guard. Where Dynamo gives no stack, it cuts the file's path short."""
    if line := line_of_trace(report):
        return line
    found = _SHORT_LOCATION.search(report)
    if found is None:
        return start
    return Line(_full_path(found[1], start), int(found[2]))


def _full_path(ending: str, start: Line) -> str:
    files = (vars(m).get("__file__") for m in list(sys.modules.values()) if hasattr(m, "__dict__"))
    known = (file for file in (start.file, *files) if isinstance(file, str))
    return next((file for file in known if file.endswith(ending)), ending)
