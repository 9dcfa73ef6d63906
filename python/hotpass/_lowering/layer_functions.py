"""Makes an IR function of each layer graph, and opaque calls of the nodes that use it."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from hotpass._compat.modes import backend_flags
from hotpass._compat.nodes import example, is_backward
from hotpass._lowering import aot
from hotpass._lowering.core import Traced, shape_env
from hotpass._lowering.importer import Module, is_tangent, write_function
from hotpass._lowering.importer.examples import has_tensor_type
from hotpass._lowering.importer.operators import CALL_BACKWARD, CALL_FORWARD
from hotpass._lowering.layer_floats import FloatInputs, markers
from hotpass._lowering.layer_graph import (
    LayerGraph,
    TensorSpec,
    inner_tensors,
    is_plain,
    same_sizes,
    spec_of,
)
from hotpass._lowering.layer_subclasses import Boundary
from hotpass._lowering.layer_views import ReturnedViews
from hotpass._runtime.autograd_node import Layout
from hotpass._runtime.overlaps import storage_of

Call = tuple[Any, list[Any]]  # a callee, and the node of each of its arguments


@dataclass(frozen=True)
class Function:
    """A layer graph that has been traced down to ATen, with its backward if it has one."""

    name: str
    text: str
    floats: FloatInputs
    boundary: Boundary
    views: ReturnedViews
    outputs: list[TensorSpec]  # these and all that follow are of the plain tensors
    written: list[int]  # the inputs that it writes into, which AOTAutograd does not see
    rereads: bool  # whether its outputs depend on what those held before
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
    calls, repeated = _top_level_calls(graph)
    # A call from one of their bodies may be traced too, and its buffers are not among `calls`.
    nested = {inner for layer in repeated for inner in _layers_inside(layer)}
    functions = [_lower(layer, f"layer{i}", module) for i, layer in enumerate(repeated)]
    private = _private_inputs(graph, calls) if any(f and f.written for f in functions) else set()
    try:
        for layer, function in zip(repeated, functions, strict=True):
            written = function.written if function else []
            buffers = {args[i] for callee, args in calls if callee is layer for i in written}
            if function is not None and buffers <= private and not (written and layer in nested):
                layer.opaque = _Caller(layer, function, module)
        yield
    finally:
        _functions.clear()
        for layer in repeated:
            layer.opaque = None


def lower_alone(layer: LayerGraph, name: str, module: Module) -> Function | None:
    """Adds a layer graph to `module`, as a function that calls those of the layers inside it."""
    with opaque_layers(layer.body, module):
        function = _lower(layer, name, module)
    if function is not None:
        module.functions.append(function.text)
    return function


def caller_of(layer: LayerGraph, function: Function) -> "_Caller":
    """Calls a function that is in another module than the graph that is being traced."""
    return _Caller(layer, function, Module(shape_env()))


def _top_level_calls(graph: GraphModule) -> tuple[list[Call], list[LayerGraph]]:
    """The calls that AOTAutograd will meet, and the layer graphs among them that are repeated.

    It goes into each layer graph that is called only once, and so meets the layers inside it.
    """
    calls, entered = list(_calls_in(graph, {})), set[LayerGraph]()
    while True:
        counts = collections.Counter(c for c, _ in calls if isinstance(c, LayerGraph))
        nested = {
            inner for layer in counts if counts[layer] == 1 for inner in _layers_inside(layer)
        }
        single = {c for c in counts if (counts[c] == 1 and c not in nested) or c in entered}
        if not single:
            return calls, list(counts)
        entered |= single
        calls = [inner for call in calls for inner in _enter(call, single)]


def _enter(call: Call, layers: set[LayerGraph]) -> Iterable[Call]:
    callee, args = call
    if not (isinstance(callee, LayerGraph) and callee in layers):
        return [call]
    inputs = callee.body.graph.find_nodes(op="placeholder")
    return _calls_in(callee.body, dict(zip(inputs, args, strict=True)))


def _calls_in(graph: GraphModule, given: dict[Node, Any]) -> Iterator[Call]:
    """`given` has the outer graph's node for each input of `graph`."""
    for node in graph.graph.nodes:
        args = node.args if isinstance(node.target, LayerGraph) else node.all_input_nodes
        yield node.target, [given.get(x, x) if isinstance(x, Node) else None for x in args]


def _layers_inside(layer: LayerGraph) -> Iterator[LayerGraph]:
    for inner in layer_graphs_in(layer.body):
        yield inner
        yield from _layers_inside(inner)


def _private_inputs(graph: GraphModule, calls: list[Call]) -> set[Node]:
    """The inputs whose memory only one argument of one call reaches, so no write can be seen."""
    uses = collections.Counter(arg for _, args in calls for arg in args)
    inputs = {n: inner_tensors(example(n)) for n in graph.graph.find_nodes(op="placeholder")}
    owners = collections.Counter(storage_of(x) for parts in inputs.values() for x in parts)
    return {
        node
        for node, parts in inputs.items()
        if uses[node] == 1 and has_tensor_type(example(node)) and owners[storage_of(parts[0])] == 1
    }


class _Caller:
    """Takes the place of a layer graph's body."""

    def __init__(self, layer: LayerGraph, function: Function, module: Module) -> None:
        self._layer, self._function, self._module = layer, function, module
        self._names: dict[str, str] = {}  # of the function's copy for each list of floats

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        count = len(self._layer.inputs)
        name = self._name_for(args[count:])

        def call(*flat: Any) -> list[Any]:
            return self._function.views.take(_OpaqueCall.apply(name, *flat))  # type: ignore[no-untyped-call]

        return self._function.boundary.call(call, args[:count])

    def _name_for(self, floats: Sequence[float]) -> str:
        function, key = self._function, repr(floats)
        if key not in self._names:
            name = self._names[key] = function.name + f"_{len(self._names)}" * bool(floats)
            text = function.text.replace(function.name, name, 1)
            self._module.functions.append(function.floats.fill_in(text, floats, self._module))
            _functions[name] = function
        return self._names[key]


def _lower(layer: LayerGraph, name: str, module: Module) -> Function | None:
    if layer.flags != backend_flags() or not _binds_its_symbols(layer):
        return None
    count = len(layer.body.graph.find_nodes(op="placeholder")) - len(layer.inputs)
    boundary = Boundary(layer)
    try:
        traced, layout = _trace(layer, boundary, markers(count))
    except Exception:
        if not boundary.has_subclasses:
            raise
        return None  # AOTAutograd knows more ways to take a subclass apart
    if layout is None or ((layout.written or layout.views) and boundary.has_subclasses):
        return None
    views = ReturnedViews(traced, layout)
    if not (views.are_understood and all(map(views.covers, layer.views))):
        return None
    views.return_bases(traced)
    for write in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if traced.returns is None:  # torch tags it as backward, which this function lacks
            write.meta.pop("partitioner_tag", None)
        elif is_backward(write):
            return None
    values = [node and node.meta["val"] for node in traced.outputs]
    results, gradients = values[: layout.outputs], values[layout.outputs :]
    expected = enumerate(part for spec in layer.outputs for part in spec.plain_parts())
    own = {i: spec for i, spec in expected if not views.covers(i)}
    floats = FloatInputs(traced.graph, count)
    if not (
        floats.are_understood
        and all(map(is_plain, results))
        and all(gradient is None or spec_of(gradient) for gradient in gradients)
        and all(same_sizes(results[i].stride(), spec.strides) for i, spec in own.items())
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
        boundary=boundary,
        views=views,
        outputs=[own.get(i) or TensorSpec.of(result) for i, result in enumerate(results)],
        written=list(layout.written),
        rereads=layout.rereads,
        tangents={i: TensorSpec.of(node.meta["val"]) for i, node in tangents.items()},
        gradients=[None if g is None else TensorSpec.of(g) for g in gradients],
        reach=_reach(traced, tangents),
    )


def _trace(
    layer: LayerGraph, boundary: Boundary, floats: list[float]
) -> tuple[Traced, Layout | None]:
    """Traces the layer graph as a function of plain tensors and sizes."""
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        inputs = boundary.examples()

    def call(*flat: Any) -> Sequence[torch.Tensor]:
        return boundary.run_body(lambda *args: layer(*args, *floats), flat)

    graph = Graph()
    placeholders = tuple(graph.placeholder(f"input_{i}") for i in range(len(inputs)))
    graph.output(graph.call_function(call, placeholders))
    wrapper = GraphModule({}, graph)
    wrapper.meta.update(layer.body.meta)
    with layer.modes.restored():
        return aot.trace(wrapper, inputs)


def _binds_its_symbols(layer: LayerGraph) -> bool:
    """Whether each symbol in the layer graph's inputs stands alone in one of them."""
    specs = [p for s in layer.inputs if isinstance(s, TensorSpec) for p in s.plain_parts()]
    sizes = [size for spec in specs for size in (*spec.sizes, *spec.strides)]
    sizes += [size for size in layer.inputs if isinstance(size, torch.SymInt)]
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
        *outputs, ctx.token = CALL_FORWARD(
            name, tensors, sizes, written=function.written, rereads=function.rereads
        )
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
def _forward_types(name: str, tensors: Any, sizes: Any, **writes: Any) -> list[torch.Tensor]:
    return [*(spec.empty() for spec in _functions[name].outputs), torch.empty(0)]


@torch.library.register_fake(CALL_BACKWARD)
def _backward_types(name: str, token: Any, tangents: Any, present: Sequence[bool]) -> list[Any]:
    gradients = zip(_functions[name].gradients, present, strict=True)
    return [spec.empty() for spec, is_present in gradients if spec and is_present]
