"""`associative_scan` as one scan of any length in each direction, if its combiner is elementwise.

Torch writes it as a tree of slices, which fixes the length. Any other combiner still gets that.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch._higher_order_ops.utils import materialize_as_graph
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

_UNTAGGED_ELEMENTWISE = (
    *(aten._to_copy, aten.alias, aten.clone, aten.detach, aten.scalar_tensor),
    *(aten.full_like, aten.ones_like, aten.zeros_like),
)


class _Combiner(NamedTuple):
    """From the members of an earlier tuple and then of a later one, all of one size, to a tuple."""

    function: Callable[..., Sequence[Tensor]]
    reads: list[set[int]]  # for each result, the earlier members that it depends on


def associative_scan(
    combiner: GraphModule, leaves: Sequence[Tensor], captured: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Takes the arguments of torch's higher-order operator, and scans along the first axis."""
    tensors = [*leaves, *(x for x in captured if isinstance(x, Tensor))]
    is_traced = all(
        isinstance(x, FakeTensor | FunctionalTensor) and not x.is_complex() for x in tensors
    )
    length = leaves[0].size(0)
    if is_traced and not statically_known_true(length < 2):
        slices = [x[0] for x in (*leaves, *leaves)]
        graph = materialize_as_graph(combiner, (*slices, *captured))
        if all(map(_is_elementwise, graph.graph.nodes)) and all(
            x.size(0) == length for x in leaves
        ):
            return _scan_elementwise(graph, leaves, captured)
    on_slices = torch.vmap(lambda *both: tuple(combiner(*both, *captured)))
    return tuple(x.clone() for x in generic_associative_scan(on_slices, list(leaves)))


def _is_elementwise(node: Node) -> bool:
    if node.op == "placeholder":
        return isinstance(node.meta.get("val"), Tensor) or not node.users
    op = node.target
    if not isinstance(op, OpOverload):
        return node.op == "output"
    # Rounding at each of a long chain of steps would lose far more than torch's tree does.
    narrows = (dtype := node.kwargs.get("dtype")) is not None and _widened(dtype) != dtype
    is_known = torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED_ELEMENTWISE
    return is_known and not narrows and torch.Tag.nondeterministic_seeded not in op.tags


def _widened(dtype: Any) -> Any:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _scan_elementwise(
    graph: GraphModule, leaves: Sequence[Tensor], captured: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Broadcasts all to one size. A captured tensor becomes a member that never changes."""
    count, device = len(leaves), leaves[0].device
    places = [k for k, x in enumerate(captured) if isinstance(x, Tensor)]
    members = [*leaves, *(captured[k].to(device)[None] for k in places)]
    rank = max(x.ndim for x in members)
    members = [x[(slice(None), *[None] * (rank - x.ndim))].to(_widened(x.dtype)) for x in members]

    def function(*both: Tensor) -> list[Tensor]:
        earlier, later = both[: len(members)], both[len(members) :]
        given = dict(zip(places, later[count:], strict=True))
        results = graph(*earlier[:count], *later[:count], *map(given.get, range(len(captured))))
        pairs = zip((*results, *later[count:]), later, strict=True)
        return [result.to(like.dtype, copy=True) for result, like in pairs]

    reads = [*_earlier_members_read(graph, count), *(set() for _ in places)]
    results = _Scan.apply(_Combiner(function, reads), *torch.broadcast_tensors(*members))
    return tuple(map(_like_leaf, results, leaves))


def _like_leaf(result: Tensor, leaf: Tensor) -> Tensor:
    while result.ndim > leaf.ndim:
        result = result.select(1, 0)
    for axis, size in enumerate(leaf.shape):
        if statically_known_true(size == 1):
            result = result.narrow(axis, 0, 1)
    return result.to(leaf.dtype, copy=True, memory_format=torch.contiguous_format)


def _earlier_members_read(graph: GraphModule, count: int) -> list[set[int]]:
    reads: dict[Node, set[int]] = {}
    for position, node in enumerate(graph.graph.nodes):
        inputs = (reads[x] for x in node.all_input_nodes)
        reads[node] = {position} if position < count else set().union(*inputs)
    return [reads[result] for result in graph.graph.output_node().args[0]]  # type: ignore[index, union-attr]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, combiner: _Combiner, *members: Tensor) -> tuple[Tensor, ...]:
        results = tuple(associative_scan_op(combiner.function, list(members), ()))
        ctx.combiner = combiner
        ctx.save_for_backward(*members, *results)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = len(gradients), ctx.saved_tensors
        members, results = saved[:count], saved[count:]
        given = {k: x for k, x in enumerate(gradients) if x is not None}
        if not given:
            return (None,) * (count + 1)
        # What `roll` brings round from the other end is never used.
        ahead = [*results, *(x.roll(-1, 0) for x in members)]
        totals = _total_gradients(ctx.combiner, ahead, given)
        wanted = [k for k in range(count) if ctx.needs_input_grad[1 + k]]
        behind = [*(x.roll(1, 0) for x in results), *members]
        inner = _pull_back(ctx.combiner, behind, totals, [count + k for k in wanted])
        positions = torch.arange(members[0].size(0), device=members[0].device)
        is_first = (positions == 0)[(..., *[None] * (members[0].ndim - 1))]
        found = {}
        for k, gradient in zip(wanted, inner, strict=True):
            found[k] = torch.where(is_first, totals.get(k, 0), gradient)
        return None, *map(found.get, range(count))


def _pull_back(
    combiner: _Combiner, at: list[Tensor], gradients: dict[int, Tensor], wanted: list[int]
) -> Sequence[Tensor]:
    """From the gradients of some of the combiner's results to those of some of its arguments."""

    def restricted(*chosen: Tensor) -> list[Tensor]:
        arguments = dict(enumerate(at)) | dict(zip(wanted, chosen, strict=True))
        results = combiner.function(*arguments.values())
        return [results[k] for k in gradients]

    pull_back = torch.func.vjp(restricted, *(at[k] for k in wanted))[1]
    return pull_back(list(gradients.values()))  # type: ignore[no-any-return]


def _total_gradients(
    combiner: _Combiner, at: list[Tensor], given: dict[int, Tensor]
) -> dict[int, Tensor]:
    """The gradient of each result, with what reaches it through the later ones.

    That is a linear recurrence from the end, `total[t] = given[t] + J[t + 1].T @ total[t + 1]`, so
    it is a scan too. Its members are the totals, and the entries of J's products that may not be 0.
    """
    floats = [k for k in range(len(combiner.reads)) if at[k].is_floating_point()]
    reaches = {k: combiner.reads[k].intersection(floats) for k in floats}
    for middle, k in itertools.product(floats, floats):
        if middle in reaches[k]:
            reaches[k] = reaches[k] | reaches[middle]
    live = sorted(set(given).union(*(reaches[k] for k in given)))
    entries: dict[tuple[int, int], Tensor] = {}
    for k in live:
        if read := sorted(reaches[k]):
            row = _pull_back(combiner, at, {k: torch.ones_like(at[k])}, read)
            entries.update(zip(((k, j) for j in read), row, strict=True))
    totals = {k: given[k] if k in given else torch.zeros_like(at[k]) for k in live}
    members: dict[Any, Tensor] = {**totals, **entries}
    function = functools.partial(_compose, list(members))
    # Each member may depend on any other, which only a second derivative would ask.
    linear = _Combiner(function, [set(range(len(members)))] * len(members))
    results = _Scan.apply(linear, *(x.flip(0) for x in members.values()))
    return {k: x.flip(0) for k, x in zip(live, results, strict=False)}


def _compose(keys: list[Any], *both: Tensor) -> list[Tensor]:
    """Composes affine maps. A key is `k` for an offset, and `(k, j)` for a factor from k to j."""
    first, second = (dict(zip(keys, both[k:], strict=False)) for k in (0, len(keys)))
    results = []
    for key in keys:
        is_factor = isinstance(key, tuple)
        terms = [] if is_factor else [second[key]]
        for middle in (k for k in keys if isinstance(k, int)):
            before, after = (
                ((key[0], middle), (middle, key[1])) if is_factor else (middle, (middle, key))
            )
            if before in first and after in second:
                terms.append(first[before] * second[after])
        total = functools.reduce(torch.add, terms) if terms else torch.zeros_like(second[key])
        results.append(total.to(second[key].dtype, copy=True))
    return results
