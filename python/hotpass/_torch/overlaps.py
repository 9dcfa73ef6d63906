"""Notices inputs that share memory in another way than those that a graph was traced with.

A graph that writes into an input is only right for one such pattern, and Dynamo has no guard on it.
"""

import collections
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from hotpass import _history
from hotpass._torch.lines import line_of_graph

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_storage_of = torch._C._storage_id  # type: ignore[attr-defined]


def guard_overlaps(
    compiled: Callable[..., Any],
    graph: GraphModule,
    inputs: Sequence[Any],
    written: Collection[int],
) -> Callable[..., Any]:
    """Runs `compiled`, or `graph` if the `written` inputs overlap otherwise than in `inputs`."""
    positions = [i for i, x in enumerate(inputs) if type(x) in _PLAIN and x.layout == torch.strided]
    if not written or len(positions) < 2:
        return compiled
    written = frozenset(written)
    traced = _overlaps(inputs, positions, written)

    def run(*args: Any) -> Any:
        if _overlaps(args, positions, written) == traced:
            return compiled(*args)
        reason = "it writes into inputs that overlap otherwise than when it was traced"
        _history.note("fallback", line_of_graph(graph), reason)
        return graph(*args)

    return run


def _overlaps(args: Sequence[Any], positions: list[int], written: Collection[int]) -> set[Any]:
    """Each pair of inputs that a write may go between, with where the two start."""
    storages = list(map(_storage_of, operator.itemgetter(*positions)(args)))
    if len(set(storages)) == len(storages):
        return set()
    spans = collections.defaultdict(list)
    for storage, i in zip(storages, positions, strict=True):
        spans[storage].append((*_span(args[i]), i))
    pairs = set()
    for sharers in spans.values():
        unfinished: list[tuple[int, int, int]] = []
        for start, end, i in sorted(sharers):
            unfinished = [span for span in unfinished if span[1] > start]
            pairs |= {(i, start, j, at) for at, _, j in unfinished if i in written or j in written}
            unfinished.append((start, end, i))
    return pairs


def _span(x: torch.Tensor) -> tuple[int, int]:
    """The first byte of `x` in its storage, and the one after its last."""
    start = int(x.storage_offset()) * x.itemsize
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.itemsize
