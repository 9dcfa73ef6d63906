"""Notices inputs that share memory in another way than those that a graph was traced with.

A graph that writes into an input is only right for one such pattern, and Dynamo has no guard on it.
"""

import collections
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from hotpass._support import history
from hotpass._support.lines import line_of_graph

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# What a tensor has in common with its views, whether or not it has memory at present.
storage_of: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def memory_of(tensor: torch.Tensor) -> int:
    """Like `storage_of`, for any layout. A sparse tensor has no storage, and stands for itself."""
    return storage_of(tensor) if tensor.layout == torch.strided else id(tensor)


def guard_overlaps(
    compiled: Callable[..., Any],
    graph: GraphModule,
    inputs: Sequence[Any],
    written: Collection[int],
    *,
    is_merged: bool = False,
) -> Callable[..., Any]:
    """Runs `compiled`, or `graph` if the `written` inputs overlap otherwise than in `inputs`.

    If `is_merged`, `compiled` takes a base in place of its views, and knows where each one lies.
    """
    positions = [i for i, x in enumerate(inputs) if type(x) in _PLAIN and x.layout == torch.strided]
    if not written or len(positions) < 2:
        return compiled
    written = frozenset(written)

    def pattern(args: Sequence[Any]) -> set[Any]:
        groups = _sharers(args, positions)
        return _places(args, groups) if is_merged else _overlaps(args, groups, written)

    traced = pattern(inputs)

    def run(*args: Any) -> Any:
        if pattern(args) == traced:
            return compiled(*args)
        reason = "it writes into inputs that overlap otherwise than when it was traced"
        history.note("fallback", line_of_graph(graph), reason)
        return graph(*args)

    return run


def find_overlaps(args: Sequence[Any], positions: list[int], written: Collection[int]) -> set[Any]:
    """Each pair of the tensors at `positions` that overlap, if one of the two is `written`."""
    return _overlaps(args, _sharers(args, positions), written) if len(positions) > 1 else set()


def _sharers(args: Sequence[Any], positions: list[int]) -> list[list[int]]:
    """The positions of the inputs in each storage that has several."""
    storages = list(map(storage_of, operator.itemgetter(*positions)(args)))
    if len(set(storages)) == len(storages):
        return []
    groups = collections.defaultdict(list)
    for storage, i in zip(storages, positions, strict=True):
        groups[storage].append(i)
    return [group for group in groups.values() if len(group) > 1]


def _overlaps(args: Sequence[Any], groups: list[list[int]], written: Collection[int]) -> set[Any]:
    """Each pair of inputs that a write may go between, with where the two start."""
    pairs = set()
    for group in groups:
        unfinished: list[tuple[int, int, int]] = []
        for start, end, i in sorted((*_span(args[i]), i) for i in group):
            unfinished = [span for span in unfinished if span[1] > start]
            pairs |= {(i, start, j, at) for at, _, j in unfinished if i in written or j in written}
            unfinished.append((start, end, i))
    return pairs


def _places(args: Sequence[Any], groups: list[list[int]]) -> set[Any]:
    """Where each input that shares a storage starts, and in what."""
    return {(group[0], i, _span(args[i]), _whole(args[i])) for group in groups for i in group}


def _whole(x: torch.Tensor) -> Any:
    """The layout of what AOTAutograd passes in place of `x`: its base, or else its storage."""
    base = x._base
    return (
        x.untyped_storage().nbytes() if base is None else (_span(base), base.shape, base.stride())
    )


def _span(x: torch.Tensor) -> tuple[int, int]:
    """The first byte of `x` in its storage, and the one after its last."""
    start = int(x.storage_offset()) * x.itemsize
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.itemsize
