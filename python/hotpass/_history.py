"""What has been compiled and what has run, kept for `hotpass.explain` and told to the log."""

import logging
import weakref
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from hotpass._errors import Line
    from hotpass._executable import Executable

log = logging.getLogger("hotpass")

Kind = Literal["fallback", "recompile", "break", "layers"]
HEADINGS: dict[Kind, str] = {
    "fallback": "Runs eagerly",
    "recompile": "Compiled again",
    "break": "Graph break",
    "layers": "Layers traced one by one",
}


class Note(NamedTuple):
    """Something about a line of the user's that costs time."""

    kind: Kind
    line: "Line"
    reason: str


@dataclass(eq=False)
class GraphRecord:
    """One graph. It lives for as long as Dynamo keeps the code that runs it."""

    function: str
    line: "Line"
    notes: list[Note]  # those of the frame that it is from
    seconds: dict[str, float] = field(default_factory=dict)  # in the front end, by phase
    is_from_cache: bool = False
    executable: "Executable | None" = None
    calls: int = 0

    def counting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, which now enters this graph in the history of whoever calls it."""

        def counted(*args: Any) -> Any:
            self.calls += 1
            active.get().graphs[self] = None
            return run(*args)

        everything.graphs[self] = None
        return counted


class History:
    """The graphs that a compiled function has run, and the notes that were made on the way."""

    def __init__(self) -> None:
        self.graphs: MutableMapping[GraphRecord, None] = weakref.WeakKeyDictionary()
        self.notes: dict[Note, None] = {}

    def keep_graphs(self) -> None:
        """From now on, holds on to graphs whose model is gone."""
        self.graphs = dict(self.graphs)


everything = History()
# `torch.compile` does not tell a backend whose graph it gets, so all its graphs share a history.
through_backend = History()
active: ContextVar[History] = ContextVar("hotpass_history", default=through_backend)


def note(kind: Kind, line: "Line", reason: str) -> Note:
    made = Note(kind, line, reason)
    if made not in everything.notes:
        log.info("%s at %s: %s", HEADINGS[kind], line, reason)
    active.get().notes[made] = everything.notes[made] = None
    return made
