"""The changes that would help most. Each rule gives sentences; the greatest gains come first."""

import collections
import itertools
from collections.abc import Iterator

import torch

from hotpass._report import wording
from hotpass._report.facts import Facts

_MOST = 2
_NOTABLE_SHARE = 0.1
_LARGE_PEAK = 1 << 30
_OFTEN = 3  # compiles for one line, beyond which the cause is not just evaluation or a size of 1
# ATen's kernels for these are the ones that anybody would call.
_LIBRARY_WORK = ("convolution", "attention", "mm", "linalg", "fft")


def advise(facts: Facts) -> list[str]:
    rules = (_fallbacks, _recompiles, _exposure, _precision, _breaks, _slow_calls, _memory, _layers)
    return list(itertools.islice((line for rule in rules for line in rule(facts)), _MOST))


def _lines(facts: Facts, kind: str) -> list[str]:
    return [wording.place(note.line) for note in facts.notes if note.kind == kind and note.line]


def _fallbacks(facts: Facts) -> Iterator[str]:
    for line in _lines(facts, "fallback")[:1]:
        yield f"The code at {line} runs eagerly. Move what fails there into a function of its own."


def _recompiles(facts: Facts) -> Iterator[str]:
    for line, count in collections.Counter(_lines(facts, "recompile")).most_common(1):
        if count >= _OFTEN:
            yield (
                f"A value read at {line} has caused {count} more compiles. Pass it as a tensor, or "
                "keep it fixed."
            )


def _exposure(facts: Facts) -> Iterator[str]:
    overlap = facts.overlap
    if overlap is None or overlap.exposed_seconds < 2 * _NOTABLE_SHARE * overlap.seconds:
        return
    gathers_again = any(("gather" in dict(sharding.backward)) for sharding in facts.shardings)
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
        if action.name.startswith("matmul f32") and _has_tensor_cores(action.device)
    )
    if seconds > 3 * _NOTABLE_SHARE * facts.seconds:
        yield (
            f"Matmuls in float32 take {wording.percent(seconds, facts.seconds)} of the time. "
            "Run the model under torch.autocast."
        )


def _has_tensor_cores(device: str) -> bool:
    return device != "cpu" and torch.cuda.get_device_capability(device) >= (7, 0)


def _breaks(facts: Facts) -> Iterator[str]:
    for line in _lines(facts, "break")[:1]:
        yield (
            f"Nothing fuses across the graph break at {line}. Write that line with tensor "
            "operations, or move it out of the compiled code."
        )


def _slow_calls(facts: Facts) -> Iterator[str]:
    spent: collections.defaultdict[tuple[str, str], float] = collections.defaultdict(float)
    for graph in facts.graphs:
        for action in graph.actions:
            is_left = (action.kind, action.executor) == ("call", "aten")
            if is_left and not any(work in action.name for work in _LIBRARY_WORK):
                spent[action.name, "".join(action.lines[:1])] += (action.seconds or 0) * graph.calls
    for (name, line), seconds in sorted(spent.items(), key=lambda item: -item[1])[:1]:
        if seconds > _NOTABLE_SHARE * facts.seconds:
            is_operator = "." in name  # unlike `cond`, which no executor can take
            yield (
                f"{wording.operator(name)}{wording.at(line)} is left to ATen "
                f"and takes {wording.percent(seconds, facts.seconds)} of the time. Write it with "
                f"operators that fuse{', or give it a kernel with hotpass.executor' * is_operator}."
            )


def _memory(facts: Facts) -> Iterator[str]:
    if facts.largest is None:
        return
    memory = facts.largest.memory
    saved = memory.timeline["saved"][memory.peak_action]
    if memory.peak_bytes >= _LARGE_PEAK and 2 * saved > memory.peak_bytes:
        yield (
            f"{wording.size(saved)} of the peak is saved for backward. If memory limits the batch, "
            "compile with memory_budget."
        )


def _layers(facts: Facts) -> Iterator[str]:
    for line in _lines(facts, "layers")[:1]:
        yield (
            f"The start would be quicker if the layers called at {line} were traced once. For that "
            "they must leave Python state and their inputs as they were."
        )
