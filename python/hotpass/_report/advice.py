"""The changes that would help most. Each rule gives sentences; the greatest gains come first.

A rule speaks only if the user can do what it says: none asks for a change inside a library.
"""

import collections
import itertools
import re
from collections.abc import Iterator

import torch

from hotpass._report import wording
from hotpass._report.facts import Facts, Note
from hotpass._support.history import Cause, remedy_for_recompiles
from hotpass._support.location import is_editable

_MOST = 2
_NOTABLE_SHARE = 0.1
_LARGE_PEAK = 1 << 30
_OFTEN = 3  # compiles for one line, beyond which the cause is not just evaluation or a size of 1
# ATen's kernels for these are the ones that anybody would call.
_LIBRARY_WORK = re.compile("convolution|attention|linalg|fft|mm(?![a-z])")


def advise(facts: Facts) -> list[str]:
    # Under another library's hooks, those are the cause of the breaks and recompiles.
    tracing = (_sharding,) if facts.remedies else (_fallbacks, _recompiles)
    later = (_slow_calls, _memory) if facts.remedies else (_breaks, _slow_calls, _memory, _layers)
    rules = (*tracing, _exposure, _precision, *later)
    return list(itertools.islice((line for rule in rules for line in rule(facts)), _MOST))


def _avoidable(facts: Facts, kind: str) -> list[Note]:
    """The first note of a kind that the user's own code has caused."""
    notes = [note for note in facts.notes if (note.kind, note.cause) == (kind, "code")]
    return [note for note in notes if kind == "layers" or is_editable(note.line)][:1]


def _sharding(facts: Facts) -> Iterator[str]:
    yield from facts.remedies


def _fallbacks(facts: Facts) -> Iterator[str]:
    for note in _avoidable(facts, "fallback"):
        yield (
            f"The function around {wording.place(note.line)} runs eagerly. Move that line into a "
            "function under torch.compiler.disable, and the rest is compiled."
        )


def _recompiles(facts: Facts) -> Iterator[str]:
    counts: collections.Counter[tuple[str, Cause]] = collections.Counter()
    for note in facts.notes:
        counts[note.line, note.cause] += note.count * (note.kind == "recompile")
    for (line, cause), count in counts.most_common():
        if count >= _OFTEN and (remedy := remedy_for_recompiles(cause, line)):
            yield f"A {cause} used{wording.at(line)} has caused {count} more compiles. {remedy}"
            return


def _exposure(facts: Facts) -> Iterator[str]:
    overlap = facts.overlap
    if overlap is None or overlap.exposed_seconds < 2 * _NOTABLE_SHARE * overlap.seconds:
        return
    gathers_again = any(s.budget_bytes and "gather" in dict(s.backward) for s in facts.shardings)
    yield (
        f"Nothing is computed for {wording.percent(overlap.exposed_seconds, overlap.seconds)} of "
        "the profile, while collectives run. Give each rank a larger batch"
        f"{', or raise memory_budget so that backward all-gathers less' * gathers_again}."
    )


def _precision(facts: Facts) -> Iterator[str]:
    seconds = sum(
        (action.seconds or 0) * graph.calls
        for graph in facts.graphs
        for action in graph.actions
        if not graph.autocast
        and action.name.startswith("matmul f32")
        and _has_tensor_cores(action.device)
    )
    if seconds > 3 * _NOTABLE_SHARE * facts.seconds:
        yield (
            f"Matmuls in float32 take {wording.percent(seconds, facts.seconds)} of the time. "
            "Run the model under torch.autocast."
        )


def _has_tensor_cores(device: str) -> bool:
    return device != "cpu" and torch.cuda.get_device_capability(device) >= (7, 0)


def _breaks(facts: Facts) -> Iterator[str]:
    for note in _avoidable(facts, "break"):
        yield (
            f"Nothing fuses across the graph break at {wording.place(note.line)}. Write that line "
            "with tensor operations, or move it out of the compiled code."
        )


def _slow_calls(facts: Facts) -> Iterator[str]:
    spent: collections.defaultdict[tuple[str, str], float] = collections.defaultdict(float)
    for graph in facts.graphs:
        for action in graph.actions:
            is_left = (action.kind, action.executor) == ("call", "aten")
            if is_left and not _LIBRARY_WORK.search(action.name):
                spent[action.name, "".join(action.lines[:1])] += (action.seconds or 0) * graph.calls
    for (name, line), seconds in sorted(spent.items(), key=lambda item: -item[1])[:1]:
        ways = ["write it with operators that fuse"] * is_editable(line)
        ways += ["give it a kernel with hotpass.executor"] * ("." in name)  # unlike `cond`
        if ways and seconds > _NOTABLE_SHARE * facts.seconds:
            yield (
                f"{wording.operator(name)}{wording.at(line)} is left to ATen and takes "
                f"{wording.percent(seconds, facts.seconds)} of the time. "
                f"{', or '.join(ways).capitalize()}."
            )


def _memory(facts: Facts) -> Iterator[str]:
    if facts.largest is None or facts.largest.budgeted or facts.largest.sharded:
        return
    memory = facts.largest.memory
    saved = memory.timeline["saved"][memory.peak_action]
    if memory.peak_bytes >= _LARGE_PEAK and 2 * saved > memory.peak_bytes:
        yield (
            f"{wording.size(saved)} of the peak is saved for backward. If memory limits the batch, "
            "compile with memory_budget."
        )


def _layers(facts: Facts) -> Iterator[str]:
    for note in _avoidable(facts, "layers"):
        yield f"Dynamo has traced {note.reason}. Without that, the start would be quicker."
