"""What has been compiled and what has run, kept for `hotpass.explain` and told to the log."""

import collections
import logging
import os
import weakref
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hotpass._compat.contexts import running_context
from hotpass._support.location import Line, internal_folders, is_editable

if TYPE_CHECKING:
    from hotpass._core import Schedule

log = logging.getLogger("hotpass")

Kind = Literal["fallback", "recompile", "break", "layers"]
# What lies behind a note. "code" is a line that could be written otherwise.
Cause = Literal["code", "shape", "value", "mode", ""]
HEADINGS: dict[Kind, str] = {
    "fallback": "Runs eagerly",
    "recompile": "Compiled again",
    "break": "Graph break",
    "layers": "Layers traced one by one",
}


class Note(NamedTuple):
    """Something about a line of the user's that costs time."""

    kind: Kind
    line: Line
    reason: str
    cause: Cause


@dataclass
class LayerTally:
    """How Dynamo got through the layers of one class that one line calls."""

    name: str
    line: Line
    is_editable: bool  # whether the class is the user's own
    calls: int = 0
    traced: int = 0
    # Why a layer was traced, unless as the first of its kind or to confirm the first.
    reasons: collections.Counter[str] = field(default_factory=collections.Counter)

    obstacle: str = ""  # the latest of those reasons that lies in the layer's own code

    def count_reused(self) -> None:
        self.calls += 1

    def count_traced(self, reason: str) -> None:
        self.calls += 1
        self.traced += 1
        self.reasons.update(filter(None, [reason]))

    @property
    def were_traced_one_by_one(self) -> bool:
        """Of two layers, both are traced in any case."""
        return self.traced == self.calls > 2 and 2 * self.reasons.total() > self.calls


@dataclass(eq=False)
class GraphRecord:
    """One graph. It lives for as long as Dynamo keeps the code that runs it."""

    function: str
    line: Line
    notes: list[Note]  # those of the frame that it is from
    rank: int | None  # of this process, if it was in a process group
    seconds: dict[str, float] = field(default_factory=dict)  # in the front end, by phase
    layers: list[LayerTally] = field(default_factory=list)
    is_from_cache: bool = False
    is_sharded: bool = False
    has_budget: bool = False
    has_autocast: bool = False
    executable: Any = None  # the runtime's `Executable`, once there is one
    calls: int = 0

    def counting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, which now enters this graph in the history of whoever calls it."""

        def counted(*args: Any) -> Any:
            self.calls += 1
            current().graphs[self] = None
            return run(*args)

        everything.graphs[self] = None
        return counted


@dataclass(eq=False)
class ShardingRecord:
    """One sharded model. It lives for as long as that does."""

    model: str
    stage: int
    ranks: int
    budget: int | None
    schedule: "Schedule | None" = None


class History:
    """The graphs that a compiled function has run, and the notes that were made on the way."""

    def __init__(self) -> None:
        self.graphs: MutableMapping[GraphRecord, None] = weakref.WeakKeyDictionary()
        self.shardings: MutableMapping[ShardingRecord, None] = weakref.WeakKeyDictionary()
        self.notes: collections.Counter[Note] = collections.Counter()
        self.remedy = ""  # for a model that another library has sharded

    def keep_graphs(self) -> None:
        """From now on, holds on to graphs whose model is gone."""
        self.graphs, self.shardings = dict(self.graphs), dict(self.shardings)


everything = History()
# That of the function from `hotpass.compile` that is running.
active: ContextVar[History | None] = ContextVar("hotpass_history", default=None)
_by_context: MutableMapping[object, History] = weakref.WeakKeyDictionary()


def of_context(context: object) -> History:
    """That of one `torch.compile` call."""
    return _by_context.get(context) or _by_context.setdefault(context, History())


def current() -> History:
    if history := active.get():
        return history
    context = running_context()
    return everything if context is None else of_context(context)


def remedy_for_recompiles(cause: Cause, file: str) -> str:
    """What the user can do about a guard in `file` that keeps failing, if anything."""
    if cause == "shape":
        return "Pad the inputs to a few fixed sizes."
    if cause == "value" and is_editable(file):
        return "Compute what depends on that value outside the compiled code, and pass in a tensor."
    return ""


def note(kind: Kind, line: Line, reason: str, cause: Cause = "") -> Note:
    for folder in internal_folders():
        reason = reason.replace(folder, os.path.basename(folder[:-1]) + os.sep)
    made = Note(kind, line, reason, cause)
    if made not in everything.notes:
        log.info("%s at %s: %s", HEADINGS[kind], line, reason)
    for history in {current(), everything}:
        history.notes[made] += 1
    return made
