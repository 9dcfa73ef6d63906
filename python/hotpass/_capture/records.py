"""Asks Dynamo why it is compiling a frame and where its graphs break, for the history."""

import contextlib
import functools
import re
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo import external_utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext
from torch.fx import GraphModule

from hotpass._capture.entry import CALLER_NAME
from hotpass._capture.recompiles import Failure
from hotpass._compat.modes import Modes
from hotpass._support import history
from hotpass._support.errors import summarize
from hotpass._support.lines import innermost, line_of_error, line_of_graph
from hotpass._support.location import Line, is_editable
from hotpass._support.ranks import has_process_group

# Stands for a break that an earlier trace has met, and that has its note already.
KNOWN_BREAK = "A call with a graph break in it"
# Dynamo's names for the breaks that a program asks for.
_DELIBERATE = (
    "Call to `torch._dynamo.graph_break()`",
    "Skip calling `torch.compiler.disable()`d function",
    "Skip inlining `torch.compiler.disable()`d function",
)


class _Frame:
    """One compile of one frame, through all of Dynamo's restarts."""

    def __init__(self, start_ns: int) -> None:
        self.notes: list[history.Note] = []
        self.counted_until = start_ns / 1e9


_frame_that_began = functools.lru_cache(maxsize=1)(_Frame)


def _frame() -> _Frame:
    return _frame_that_began(get_metrics_context()._start_time_ns)


def note(kind: history.Kind, line: Line | None, reason: str, cause: history.Cause) -> None:
    """Makes a note on the frame that is being traced. With no `line`, on the line that is."""
    line = line or traced_line()
    if line is not None:
        _frame().notes.append(history.note(kind, line, reason, cause))


def layer_tally(output: Any, kind: type) -> history.LayerTally:
    """Counts the calls to layers of one class at the line that is being traced."""
    line = traced_line() or Line("<unknown>", 0)
    file = getattr(getattr(getattr(kind, "forward", None), "__code__", None), "co_filename", "")
    tally = history.LayerTally(kind.__name__, line, is_editable(file))
    return _tallies(output).setdefault((kind.__name__, line), tally)


def _tallies(output: Any) -> dict[tuple[str, Line], history.LayerTally]:
    """They are kept on the graph, so that a trace that Dynamo abandons leaves none."""
    tallies: dict[tuple[str, Line], history.LayerTally] = vars(output).setdefault(
        "hotpass_tallies", {}
    )
    return tallies


def traced_line() -> Line | None:
    stack = TracingContext.extract_stack()
    return innermost(Line(frame.filename, frame.lineno or 0) for frame in stack)


def note_break(error: BaseException) -> None:
    kind, stack = getattr(error, "gb_type", None), getattr(error, "real_stack", None)
    if kind != KNOWN_BREAK:
        is_avoidable = bool(stack and is_editable(stack[-1].filename)) and kind not in _DELIBERATE
        note("break", line_of_error(error), describe_break(error), "code" if is_avoidable else "")


def describe_break(error: BaseException) -> str:
    headline, *details = [line.strip() for line in str(error).strip().splitlines()] or [""]
    for detail in details:
        if detail.startswith("Explanation: "):
            return f"{headline}. {detail.removeprefix('Explanation: ')}"[:400]
    return summarize(error)


def _function_name() -> str:
    """A module goes by its class, since its `forward` is often some decorator's `wrapper`."""
    tx = InstructionTranslator.current_tx()
    name = getattr(tx.f_code, "co_qualname", tx.f_code.co_name).rpartition("<locals>.")[2]
    name, resumed = re.subn(r"torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", name)
    owner = tx.f_locals.get("self")
    if (target := _wrapped_target(tx.f_code, tx.f_locals)) is not None:
        name, owner = getattr(target, "__name__", name), getattr(target, "__self__", target)
    if isinstance(owner, torch.nn.Module):
        name = type(owner).__name__
    return f"{name} (resumed)" if resumed else name


def _wrapped_target(code: types.CodeType, variables: Mapping[str, object]) -> object:
    """Dynamo does not start from torch's own code, so it and entry.py call that from a wrapper."""
    if code.co_filename == external_utils.__file__:
        return variables.get("fn")
    return variables.get("target") if code.co_name == CALLER_NAME else None


@contextlib.contextmanager
def recording(graph: GraphModule) -> Iterator[history.GraphRecord]:
    """A record for the graph that the enclosed code compiles."""
    frame = _frame()
    rank = dist.get_rank() if has_process_group() else None
    record = history.GraphRecord(_function_name(), line_of_graph(graph), frame.notes, rank)
    if failure := get_metrics_context()._metrics.get("recompile_reason"):
        failed = Failure.of(str(failure), record.line)
        note("recompile", failed.line, failed.reason, failed.cause)
    record.has_autocast = any(enabled for enabled, _ in Modes.current().autocast)
    record.layers = list(_tallies(InstructionTranslator.current_tx().output).values())
    for tally in record.layers:
        if tally.were_traced_one_by_one:
            reason = tally.obstacle or tally.reasons.most_common(1)[0][0]
            cause: history.Cause = "code" if tally.obstacle and tally.is_editable else ""
            note("layers", tally.line, f"each of {tally.calls} {tally.name}, since {reason}", cause)
    start = time.time()
    record.seconds["dynamo"] = start - frame.counted_until
    yield record
    frame.counted_until = time.time()
    in_core = sum(record.executable.seconds.values()) if record.executable else 0
    record.seconds["autograd"] = max(frame.counted_until - start - in_core, 0)
    history.log.info(
        "Compiled a graph of %s at %s in %.1f s%s",
        record.function,
        record.line,
        sum(record.seconds.values()) + in_core,
        ", with its trace from the cache" if record.is_from_cache else "",
    )
