"""Multiplies the equal-shaped matrices of an update in batches, as Muon needs.

Matmuls that are computed in the same way, from tensors of the same types, cannot depend on each
other. They become one `bmm`, and the work between two such batches is done on the whole stack.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch

from hotpass._step.values import Call, Type, Value

aten = torch.ops.aten

_BATCHED = {aten.mm.default: aten.bmm.default, aten.addmm.default: aten.baddbmm.default}
_TRANSPOSES = (aten.t_copy.default, aten.permute_copy.default, aten.transpose_copy.int)
_MOST_BYTES = 128 << 20  # of a stack. One matrix of a quarter of this fills a GPU by itself


def batch_matmuls(calls: Sequence[Call]) -> bool:
    """Changes calls that are in the order of their dependencies. Gives whether it has."""
    if not any(map(is_matmul, calls)):
        return False
    stacks: dict[tuple[Value, ...], Value] = {}
    for group in _groups(calls):
        largest = max(_bytes(x.type) for x in (*group[0].operands(), *group[0].results))
        count = math.ceil(len(group) / max(_MOST_BYTES // largest, 1))
        for batch in (group[k::count] for k in range(count)):
            if len(batch) > 1:
                stack = _batch(_BATCHED[batch[0].target], batch, stacks)
                for k, call in enumerate(batch):
                    call.target, call.args = aten.select_copy.int, [stack, 0, k]
    return bool(stacks)


def is_matmul(call: Call) -> bool:
    """An outer product is none: it fuses with what reads it."""
    sizes = (
        [x.type.sizes for x in call.operands() if _is_tensor(x)] if call.target in _BATCHED else []
    )
    return bool(sizes) and all(len(s) == 2 and min(s) > 1 for s in sizes)


def _groups(calls: Sequence[Call]) -> list[list[Call]]:
    numbers: dict[Any, int] = {}
    shapes: dict[Value, int] = {}  # equal for values that are computed in the same way
    groups = collections.defaultdict(list)
    for call in calls:
        is_section = isinstance(call.target, str)
        operands = () if is_section else tuple(shapes.get(x, x.type) for x in call.operands())
        way = numbers.setdefault(call if is_section else (call.target, operands), len(numbers))
        for result in call.results:
            shapes[result] = numbers.setdefault((way, result.type), len(numbers))
        if is_matmul(call):
            groups[shapes[call.results[0]], _settings(call)].append(call)
    return list(groups.values())


def _settings(call: Call) -> tuple[Any, ...]:
    """The arguments that a batch cannot vary."""
    return tuple(None if _is_tensor(x) else x if type(x) is Value else repr(x) for x in call.args)


def _batch(target: Any, calls: Sequence[Call], stacks: dict[tuple[Value, ...], Value]) -> Value:
    columns = zip(*(call.args for call in calls), strict=True)
    args = [_stack(column, stacks) if _is_tensor(column[0]) else column[0] for column in columns]
    values = tuple(call.results[0] for call in calls)
    stacks[values] = Call(target, args, [_stacked(values)], calls[0].marks).results[0]
    return stacks[values]


def _stack(values: tuple[Value, ...], stacks: dict[tuple[Value, ...], Value]) -> Value:
    if values not in stacks:
        calls: Any = [value.call for value in values]
        if _are_alike(values) and _transposes(calls[0]):  # which the GEMM does for free
            matrices = tuple(call.args[0] for call in calls)
            target, args = aten.transpose_copy.int, [_stack(matrices, stacks), 1, 2]
        elif _follow_batch(values, stacks):
            return _batch(calls[0].target, calls, stacks)
        else:
            target, args = aten.stack.default, [list(values), 0]
        stacks[values] = Call(target, args, [_stacked(values)], "").results[0]
    return stacks[values]


def _follow_batch(values: tuple[Value, ...], stacks: dict[Any, Value], depth: int = 6) -> bool:
    """Whether the values come from a stack, by the same transposes and elementwise calls."""
    if values in stacks:
        return True
    if depth == 0 or not _are_alike(values):
        return False
    calls: Any = [value.call for value in values]
    positions = [k for k, x in enumerate(calls[0].args) if _is_tensor(x)]
    fits = _transposes(calls[0]) or (
        torch.Tag.pointwise in calls[0].target.tags
        and all(c.args[k].type.sizes == values[0].type.sizes for c in calls for k in positions)
    )
    columns = (tuple(call.args[k] for call in calls) for k in positions)
    return fits and any(_follow_batch(column, stacks, depth - 1) for column in columns)


def _are_alike(values: Sequence[Value]) -> bool:
    """Whether one operator gives them all, with the same settings."""
    calls: Any = [value.call for value in values]
    if any(
        value.feed or isinstance(call.target, str)
        for value, call in zip(values, calls, strict=True)
    ):
        return False
    return len({(call.target, _settings(call)) for call in calls}) == 1


def _transposes(call: Call) -> bool:
    axes: list[Any] = [[], [[1, 0]], [0, 1], [1, 0], [-2, -1], [-1, -2]]
    return call.target in _TRANSPOSES and call.args[1:] in axes


def _stacked(values: Sequence[Value]) -> Type:
    rows, columns = values[0].type.sizes
    sizes, strides = (len(values), rows, columns), (rows * columns, columns, 1)
    return values[0].type._replace(sizes=sizes, strides=strides)  # type: ignore[no-any-return]


def _is_tensor(argument: Any) -> bool:
    return type(argument) is Value and isinstance(argument.type, Type)


def _bytes(kind: Any) -> int:
    return int(math.prod(kind.sizes) * kind.dtype.itemsize) if isinstance(kind, Type) else 0
