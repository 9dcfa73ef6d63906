"""Rewrites the calls in a Dynamo graph that AOTAutograd would trace differently from eager."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.nn import functional

from hotpass._compat.nodes import example, mark_backward, may_be_written
from hotpass._lowering import resizing
from hotpass._lowering.importer.calls import attribute
from hotpass._runtime.overlaps import memory_of


class RankDependsOnData(Exception):
    """The frame has to be traced again, with a graph break where its sizes come from data."""


def check_classes(graph: GraphModule) -> None:
    """`one_hot` is traced as a comparison, which gives a row of zeros for a bad class."""
    _retarget(graph, _calls(graph, functional.one_hot), one_hot)


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if num_classes != -1:
        torch._check(num_classes > 0, lambda: "one_hot needs at least one class")
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.index_select(0, tensor.flatten()).view(tensor.shape)
    return functional.one_hot(tensor, num_classes)


def check_resizes(graph: GraphModule) -> None:
    """`interpolate` is traced without its checks, and with a slow gradient."""
    _retarget(graph, _calls(graph, functional.interpolate), resizing.interpolate)


def keep_between_windows(graph: GraphModule) -> None:
    """A write through `unfold` is traced as if it zeroed the elements that are in no window."""
    calls = _calls(graph, "unfold", torch.ops.aten.unfold, torch.ops.aten.unfold.default)
    _retarget(graph, list(filter(may_be_written, calls)), windows)


def windows(tensor: torch.Tensor, dimension: int, size: int, step: int) -> torch.Tensor:
    view = tensor.unfold(dimension, size, step)
    if size > step or tensor.ndim == 0:
        return view  # torch refuses to trace a write into windows that overlap
    if size < step:
        return tensor.as_strided(view.shape, view.stride())  # and this one, if `tensor` is a view
    axis = dimension % tensor.ndim
    count = view.shape[axis]
    return tensor.narrow(axis, 0, count * size).unflatten(axis, (count, size)).movedim(axis + 1, -1)


def check_strided_views(graph: GraphModule) -> None:
    """Refuses a graph in which `as_strided` may reach past an input whose storage is written.

    AOTAutograd follows the writes into an input's own elements, and knows of no others.
    """
    names = ("as_strided", "as_strided_")
    operators = [getattr(torch.ops.aten, name) for name in names]
    functions = (torch.as_strided, torch.as_strided_, *operators, *(o.default for o in operators))
    views = list(map(example, _calls(graph, *names, *functions)))
    for node in graph.graph.find_nodes(op="placeholder") if views else ():
        if not torch.is_tensor(x := example(node)) or not may_be_written(node):
            continue
        if not all(_lies_in(view, x) for view in views if memory_of(view) == memory_of(x)):
            raise NotImplementedError("as_strided may reach outside an input that is written")


def _lies_in(view: torch.Tensor, x: torch.Tensor) -> bool:
    start = view.storage_offset() - x.storage_offset()
    axes = zip(view.shape, view.stride(), strict=True)
    end = start + 1 + sum((size - 1) * stride for size, stride in axes)
    return (
        is_non_overlapping_and_dense_or_false(x)
        and view.dtype == x.dtype
        and statically_known_true(start >= 0)
        and statically_known_true(end <= x.numel())
    )


def check_ranks(graph: GraphModule) -> None:
    """`squeeze` is traced as if a size that depends on data were never 1."""
    for node in _calls(graph, "squeeze", "squeeze_", torch.squeeze):
        if any(_may_be_one(size) for _, size in _squeezed_sizes(node)):
            raise RankDependsOnData


def refuse_rank_from_data(graph: GraphModule) -> None:
    """Where the frame cannot be traced again, the graph raises if such a size is 1."""
    nodes = _calls(graph, "squeeze", "squeeze_", torch.squeeze)
    axes = [(n, axis) for n in nodes for axis, size in _squeezed_sizes(n) if _may_be_one(size)]
    for node, axis in axes:
        with graph.graph.inserting_before(node):
            graph.graph.call_function(_assert_not_one, (node.all_input_nodes[0], axis))
    if axes:
        graph.recompile()


def _assert_not_one(tensor: torch.Tensor, axis: int) -> None:
    problem = "squeeze of a size that depends on data needs a graph break when that size is 1"
    torch.ops.aten._assert_scalar.default(tensor.size(axis) != 1, problem)


def _squeezed_sizes(node: Node) -> list[tuple[int, Any]]:
    """Each with its axis."""
    sizes = node.all_input_nodes[0].meta["example_value"].shape
    axes: Any = node.args[1:] or node.kwargs.get("dim")
    named = [axis for axis in torch.utils._pytree.tree_leaves(axes) if isinstance(axis, int)]
    return [(axis, sizes[axis]) for axis in named] if named and sizes else list(enumerate(sizes))


def _may_be_one(size: Any) -> bool:
    return has_free_unbacked_symbols(size) and not statically_known_true(size != 1)


def own_function_calls(graph: GraphModule) -> list[Any]:
    """Its calls of an `autograd.Function` of the user's."""
    return [node for node in graph.graph.nodes if str(node.target) == "autograd_function_apply"]


def differentiate_backwards(graph: GraphModule) -> None:
    """The backward of such a function is traced under `no_grad`, which hides it from a second
    derivative. Without that it runs in the mode that autograd sets, as in eager."""
    for node in own_function_calls(graph):
        backward = attribute(node.args[1])
        switches = _calls(backward, torch._C._set_grad_enabled)
        if len(switches) > 1 and min(switches).args == (False,):
            backward.graph.erase_node(min(switches))
            backward.graph.erase_node(max(switches))
            backward.recompile()


def mark_backwards(graph: GraphModule) -> None:
    """AOTAutograd does not say that the backward of such a function is backward. What it computes
    from saved tensors alone, such as a decoded weight, would then pass for work of forward."""
    for node in own_function_calls(graph):
        for inner in attribute(node.args[1]).graph.nodes:
            mark_backward(inner)


def takes_gradients(graph: GraphModule) -> bool:
    return bool(_calls(graph, torch.autograd.grad))


def has_tangents(graph: GraphModule) -> bool:
    """Whether it uses forward-mode differentiation. Releases differ in where its function is."""
    return any(getattr(node.target, "__name__", "") == "_make_dual" for node in graph.graph.nodes)


def seal_outputs(graph: GraphModule) -> None:
    """A returned view is made again from its base, which would bypass such a function between."""
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        for node in output.all_input_nodes:
            sealed = graph.graph.call_function(_seal, (node,))
            sealed.meta["example_value"] = example(node)
            output.replace_input_with(node, sealed)
    graph.recompile()


def _seal(output: Any) -> Any:
    if not isinstance(output, FunctionalTensor) or output._base is None:
        return output
    node: Any = output.grad_fn
    while node is not None and node is not output._base.grad_fn and node.next_functions:
        if isinstance(node, BackwardCFunction):
            return _NoView.apply(output)  # type: ignore[no-untyped-call]
        node = node.next_functions[0][0]
    return output


class _NoView(torch.autograd.Function):
    """Shares the memory of a view, without being one in the eyes of autograd."""

    @staticmethod
    def forward(ctx: Any, view: torch.Tensor) -> torch.Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def drop_checkpoints(graph: GraphModule) -> None:
    """For a graph that is to run eagerly, where a checkpoint would draw new numbers in backward."""
    _retarget(graph, _calls(graph, torch.ops.higher_order.tag_activation_checkpoint), _call_body)


def _call_body(body: GraphModule, *args: Any, **settings: Any) -> Any:
    return body(*args)


def _calls(graph: GraphModule, *targets: Callable[..., Any] | str) -> list[Node]:
    """A string names a method."""
    nodes = []
    for target in targets:
        op = "call_method" if isinstance(target, str) else "call_function"
        nodes += graph.graph.find_nodes(op=op, target=target, sort=False)
    return nodes


def _retarget(graph: GraphModule, nodes: list[Node], new: Callable[..., Any]) -> None:
    for node in nodes:
        node.op, node.target = "call_function", new
    if nodes:
        graph.recompile()
