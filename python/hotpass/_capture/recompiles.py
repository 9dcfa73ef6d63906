"""Notices when one value makes the same code compile over and over."""

import collections
import re
from typing import Any

from hotpass._support.errors import RecompileWarning, warn_once
from hotpass._support.lines import line_of_trace
from hotpass._support.location import Line

# Training, evaluation and a size of 1 each take a compile of their own. More is a pattern.
_TOLERATED = 3

_FRAME_ID = re.compile(r"^\d+/\d+(_\d+)?: ")
_NUMBER = re.compile(r"(?<![\w\[])-?\d[\d.e+-]*|(?<=== )'.*'")
_SHORT_LOCATION = re.compile(r"# (\S+):(\d+) in ")


class RecompileWatch:
    """Counts the guards that fail, with the values in them left out."""

    def __init__(self) -> None:
        self.last_line: Line | None = None
        self._counts: collections.Counter[tuple[int, str]] = collections.Counter()
        self._failed: dict[tuple[int, str], str] = {}

    def note_failure(self, failure: Any) -> None:
        """Takes Dynamo's report of why one earlier compile does not fit the present frame."""
        guard = _guard(failure.reason)
        if "___check_type_id" not in guard:  # code that several classes share
            self._failed.setdefault((id(failure.orig_code), _NUMBER.sub("", guard)), failure.reason)

    def frame_compiled(self, start: Line) -> None:
        """Warns if the frame that starts at `start` was compiled for a familiar reason."""
        failed, self._failed = self._failed, {}
        for key, reason in failed.items():
            self._counts[key] += 1
            if self._counts[key] > _TOLERATED:
                self.last_line = line = _location(reason, start)
                warn_once(
                    RecompileWarning,
                    line,
                    f"Hotpass keeps compiling the code at {line} again, because a value changes "
                    f"between calls. The assumption that failed: {_guard(reason)}. "
                    "Pass that value as a tensor, or keep it fixed.",
                )


def explain_failure(reason: str, start: Line) -> tuple[Line, str]:
    """The line and the gist of Dynamo's report of a guard that failed in the frame at `start`."""
    guard = _guard(reason)
    if guard.startswith("GLOBAL_STATE changed: "):
        return start, f"torch's {guard.removeprefix('GLOBAL_STATE changed: ')} has changed"
    return _location(reason, start), f"this no longer holds: {guard}"


def _guard(reason: str) -> str:
    return _FRAME_ID.sub("", reason).partition("\n")[0].partition("  #")[0].strip()


def _location(reason: str, start: Line) -> Line:
    """The line that made the guard. Where Dynamo gives no stack, it cuts the file's path short."""
    if line := line_of_trace(reason):
        return line
    found = _SHORT_LOCATION.search(reason)
    if found is None:
        return start
    return Line(start.file if start.file.endswith(found[1]) else found[1], int(found[2]))
