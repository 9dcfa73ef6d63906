"""Makes an IR function of each layer graph, and opaque calls of the nodes that use it."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from hotpass._compat.modes import backend_flags
from hotpass._lowering import aot
from hotpass._lowering.core import Traced
from hotpass._lowering.importer import Module, is_tangent, write_function
from hotpass._lowering.importer.operators import CALL_BACKWARD, CALL_FORWARD
from hotpass._lowering.layer_graph import LayerGraph, TensorSpec, is_plain, same_sizes


@dataclass(frozen=True)
class Function:
    """A layer graph that has been traced down to ATen, with its backward if it has one."""

    name: str
    outputs: list[TensorSpec]
    tangents: dict[int, TensorSpec]  # by the output that each belongs to
    gradients: list[TensorSpec | None]
    reach: list[set[int]]  # for each gradient, the outputs whose tangents it depends on


# The functions that the graph being traced may call. Dynamo compiles one graph at a time.
_functions: dict[str, Function] = {}


def layer_graphs_in(graph: GraphModule) -> collections.Counter[LayerGraph]:
    """The layer graphs that `graph` calls, and how often."""
    return collections.Counter(
        n.target for n in graph.graph.nodes if isinstance(n.target, LayerGraph)
    )


@contextlib.contextmanager
def opaque_layers(graph: GraphModule, module: Module) -> Iterator[None]:
    """Adds the repeated layer graphs to `module`, and hides their bodies from AOTAutograd.

    It still traces through the others, as if they had never been set apart.
    """
    functions: dict[LayerGraph, Function] = {}
    for layer, calls in layer_graphs_in(graph).items():
        if calls > 1 and (function := _lower(layer, f"layer{len(functions)}", module)):
            functions[layer] = function
    try:
        for layer, function in functions.items():
            _functions[function.name] = function
            layer.opaque = functools.partial(_OpaqueCall.apply, function)
        yield
    finally:
        _functions.clear()
        for layer in functions:
            layer.opaque = None


def _lower(layer: LayerGraph, name: str, module: Module) -> Function | None:
    if layer.flags != backend_flags() or not _binds_its_symbols(layer):
        return None
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        inputs = [
            spec.empty().requires_grad_(spec.requires_grad)
            if isinstance(spec, TensorSpec)
            else spec
            for spec in layer.inputs
        ]
    with layer.modes.restored():
        traced, layout = aot.trace(layer.body, inputs)
    writes = traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    if layout is None or layout.views or writes:
        return None

    values = [node and node.meta["val"] for node in traced.outputs]
    results, gradients = values[: layout.outputs], values[layout.outputs :]
    if not all(value is None or is_plain(value) for value in values):
        return None
    if not all(
        same_sizes(r.stride(), s.strides) for r, s in zip(results, layer.outputs, strict=True)
    ):
        return None
    fresh_symbols = module.fresh_symbols
    text = write_function(module, name, traced.graph, traced.returns)
    if module.fresh_symbols != fresh_symbols:
        return None  # each call would have to bind them anew
    module.functions.append(text)
    tangents = dict(zip(layout.differentiable, filter(is_tangent, traced.graph.nodes), strict=True))
    return Function(
        name=name,
        outputs=layer.outputs,
        tangents={i: TensorSpec.of(node.meta["val"]) for i, node in tangents.items()},
        gradients=[None if g is None else TensorSpec.of(g) for g in gradients],
        reach=_reach(traced, tangents),
    )


def _binds_its_symbols(layer: LayerGraph) -> bool:
    """Whether each symbol in the layer graph's inputs stands alone in one of them."""
    specs = layer.inputs
    sizes = [
        n for s in specs for n in ((*s.sizes, *s.strides) if isinstance(s, TensorSpec) else [s])
    ]
    alone = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
    return all(symbol in alone for symbol in free_symbols(sizes))


def _reach(traced: Traced, tangents: dict[int, Node]) -> list[set[int]]:
    reach = {node: {output} for output, node in tangents.items()}
    for node in traced.graph.nodes:
        reach.setdefault(node, set()).update(*(reach[i] for i in node.all_input_nodes))
    return [reach.get(gradient, set()) for gradient in traced.gradients]


class _OpaqueCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        *outputs, ctx.token = CALL_FORWARD(function.name, tensors, args[len(tensors) :])
        ctx.function = function
        ctx.mark_non_differentiable(
            *(o for i, o in enumerate(outputs) if i not in function.tangents)
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arrived: Any) -> tuple[Any, ...]:
        function: Function = ctx.function
        absent = {i for i, tangent in enumerate(arrived) if tangent is None}
        present = [
            gradient is not None and not (reach and reach <= absent)
            for gradient, reach in zip(function.gradients, function.reach, strict=True)
        ]
        tangents = [_conform(arrived[i], spec) for i, spec in function.tangents.items()]
        gradients = iter(CALL_BACKWARD(function.name, ctx.token, tangents, present))
        return (None, *(next(gradients) if is_present else None for is_present in present))


def _conform(tangent: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor | None:
    """The tangent, laid out as it was when the function was traced."""
    if tangent is None:
        return None
    if same_sizes([*tangent.stride(), tangent.storage_offset()], [*spec.strides, 0]):
        return tangent
    order = sorted(range(tangent.ndim), key=lambda axis: -_hint(spec.strides[axis]))
    dense = tangent.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(axis) for axis in range(tangent.ndim)])


def _hint(size: Any) -> int:
    hint: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    return int(hint)


@torch.library.register_fake(CALL_FORWARD)
def _forward_types(name: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    return [*(spec.empty() for spec in _functions[name].outputs), torch.empty(0)]


@torch.library.register_fake(CALL_BACKWARD)
def _backward_types(name: str, token: Any, tangents: Any, present: Sequence[bool]) -> list[Any]:
    gradients = zip(_functions[name].gradients, present, strict=True)
    return [spec.empty() for spec, is_present in gradients if spec and is_present]
