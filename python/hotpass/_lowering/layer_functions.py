"""Makes an IR function of each layer graph, and opaque calls of the nodes that use it."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from hotpass._compat.modes import backend_flags
from hotpass._lowering import aot
from hotpass._lowering.core import Traced
from hotpass._lowering.importer import Module, is_tangent, write_function
from hotpass._lowering.importer.operators import CALL_BACKWARD, CALL_FORWARD
from hotpass._lowering.layer_floats import FloatInputs, markers
from hotpass._lowering.layer_graph import (
    LayerGraph,
    TensorSpec,
    inner_tensors,
    is_plain,
    same_sizes,
)
from hotpass._runtime.autograd_node import Layout
from hotpass._runtime.overlaps import storage_of


@dataclass(frozen=True)
class Function:
    """A layer graph that has been traced down to ATen, with its backward if it has one.

    It writes into no input. It returns the new values of those that the layer writes into, after
    its outputs, and the caller stores them.
    """

    name: str
    text: str
    floats: FloatInputs
    outputs: list[TensorSpec]
    written: list[int]  # among the tensors that it takes
    write_only: list[int]  # those of them on which the layer's outputs do not depend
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
    repeated = [layer for layer, calls in layer_graphs_in(graph).items() if calls > 1]
    functions = [_lower(layer, f"layer{i}", module) for i, layer in enumerate(repeated)]
    try:
        for layer, function in zip(repeated, functions, strict=True):
            layer.opaque = function and _Caller(layer, function, module)
        yield
    finally:
        _functions.clear()
        for layer in repeated:
            layer.opaque = None


class _Caller:
    """Takes the place of a layer graph's body. Returns None for a call that needs the body."""

    def __init__(self, layer: LayerGraph, function: Function, module: Module) -> None:
        self._layer, self._function, self._module = layer, function, module
        self._names: dict[str, str] = {}  # of the function's copy for each list of floats

    def __call__(self, *args: Any) -> Sequence[torch.Tensor] | None:
        function, count = self._function, len(self._layer.inputs)
        tensors = [tensor for arg in args for tensor in inner_tensors(arg)]
        sizes = [arg for arg in args[:count] if not isinstance(arg, torch.Tensor)]
        storages = [storage_of(tensor) for tensor in tensors] if function.written else []
        if any(storages.count(storages[i]) > 1 for i in function.written):
            return None  # a write could be seen through another input
        results = _OpaqueCall.apply(self._name_for(args[count:]), *tensors, *sizes)
        outputs, updates = results[: len(self._layer.outputs)], results[len(self._layer.outputs) :]
        for index, value in zip(function.written, updates, strict=True):
            tensors[index].copy_(value)
        return tuple(outputs)

    def _name_for(self, floats: Sequence[float]) -> str:
        function, key = self._function, repr(floats)
        if key not in self._names:
            name = self._names[key] = function.name + f"_{len(self._names)}" * bool(floats)
            text = function.text.replace(function.name, name, 1)
            self._module.functions.append(function.floats.fill_in(text, floats, self._module))
            _functions[name] = function
        return self._names[key]


def _lower(layer: LayerGraph, name: str, module: Module) -> Function | None:
    specs = [spec for spec in layer.inputs if isinstance(spec, TensorSpec)]
    if (
        layer.flags != backend_flags()
        or not _binds_its_symbols(layer)
        or any(spec.subclass and spec.requires_grad for spec in specs)
        or any(spec.subclass for spec in layer.outputs)
    ):
        return None
    count = len(layer.body.graph.find_nodes(op="placeholder")) - len(layer.inputs)
    traced, layout = _trace(layer, markers(count))
    if layout is None or layout.views or layout.hidden:
        return None
    written = _return_writes(traced)
    returns = layout.outputs + len(written)
    values = [node and node.meta["val"] for node in traced.outputs]
    results, gradients = values[: layout.outputs], values[returns:]
    floats = FloatInputs(traced.graph, count)
    if not (
        floats.are_understood
        and all(value is None or is_plain(value) for value in values)
        and all(
            same_sizes(r.stride(), s.strides) for r, s in zip(results, layer.outputs, strict=True)
        )
    ):
        return None
    fresh_symbols = module.fresh_symbols
    text = write_function(module, name, traced.graph, traced.returns)
    if module.fresh_symbols != fresh_symbols:
        return None  # each call would have to bind them anew
    tangents = dict(zip(layout.differentiable, filter(is_tangent, traced.graph.nodes), strict=True))
    return Function(
        name=name,
        text=text,
        floats=floats,
        outputs=[*layer.outputs, *map(TensorSpec.of, values[layout.outputs : returns])],
        written=written,
        write_only=[] if layout.rereads else written,
        tangents={i: TensorSpec.of(node.meta["val"]) for i, node in tangents.items()},
        gradients=[None if g is None else TensorSpec.of(g) for g in gradients],
        reach=_reach(traced, tangents),
    )


def _trace(layer: LayerGraph, floats: list[float]) -> tuple[Traced, Layout | None]:
    """Traces the layer graph as a function of plain tensors and sizes."""
    specs = layer.inputs
    inputs: list[Any] = []
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        for spec in specs:
            if isinstance(spec, TensorSpec):
                inputs += (
                    x.requires_grad_(spec.requires_grad) for x in inner_tensors(spec.empty())
                )
            else:
                inputs.append(spec)

    def call(*flat: Any) -> Sequence[torch.Tensor]:
        take = functools.partial(next, iter(flat))
        args = [
            s.assemble(lambda _: take()) if isinstance(s, TensorSpec) else take() for s in specs
        ]
        return layer(*args, *floats)

    graph = Graph()
    placeholders = tuple(graph.placeholder(f"input_{i}") for i in range(len(inputs)))
    graph.output(graph.call_function(call, placeholders))
    with layer.modes.restored():
        return aot.trace(GraphModule({}, graph), inputs)


def _return_writes(traced: Traced) -> list[int]:
    """Makes outputs of the values that a graph writes into its inputs. Says which inputs."""
    graph = traced.graph
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inputs = graph.find_nodes(op="placeholder")
    written = [inputs.index(write.args[0]) for write in writes]
    outputs = traced.outputs
    returns = len(outputs) if traced.returns is None else traced.returns
    updates = [write.args[1] for write in writes]
    graph.output_node().args = ([*outputs[:returns], *updates, *outputs[returns:]],)
    if traced.returns is not None:
        traced.returns += len(writes)
    for write in writes:
        write.replace_all_uses_with(write.args[1])
        graph.erase_node(write)
    return written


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
    def forward(ctx: Any, name: str, *args: Any) -> tuple[torch.Tensor, ...]:
        function = _functions[name]
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        sizes = args[len(tensors) :]
        *outputs, ctx.token = CALL_FORWARD(name, tensors, sizes, write_only=function.write_only)
        ctx.name_in_module = name
        ctx.mark_non_differentiable(
            *(o for i, o in enumerate(outputs) if i not in function.tangents)
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arrived: Any) -> tuple[Any, ...]:
        name = ctx.name_in_module
        function = _functions[name]
        absent = {i for i, tangent in enumerate(arrived) if tangent is None}
        present = [
            gradient is not None and not (reach and reach <= absent)
            for gradient, reach in zip(function.gradients, function.reach, strict=True)
        ]
        tangents = [_conform(arrived[i], spec) for i, spec in function.tangents.items()]
        gradients = iter(CALL_BACKWARD(name, ctx.token, tangents, present))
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
def _forward_types(name: str, tensors: Any, sizes: Any, write_only: Any = ()) -> list[torch.Tensor]:
    return [*(spec.empty() for spec in _functions[name].outputs), torch.empty(0)]


@torch.library.register_fake(CALL_BACKWARD)
def _backward_types(name: str, token: Any, tangents: Any, present: Sequence[bool]) -> list[Any]:
    gradients = zip(_functions[name].gradients, present, strict=True)
    return [spec.empty() for spec, is_present in gradients if spec and is_present]
