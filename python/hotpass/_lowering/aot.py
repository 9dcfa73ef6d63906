"""Runs AOTAutograd for its joint graph, and takes over from there.

AOTAutograd expects to split the joint graph itself and to hand each half to a compiler. The core
does both, so AOTAutograd gets two stub graphs that only say how many values pass between them.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import sympy
import torch
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
)
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.sym_node import SymNode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hotpass._lowering import eager_rng
from hotpass._lowering.aot_wrapper import (
    WithSubclasses,
    adapt_function,
    has_subclasses,
)
from hotpass._lowering.complex_pairs import multiply_as_pairs
from hotpass._lowering.core import Traced, shape_env
from hotpass._lowering.dead_code import keeping_unused_calls
from hotpass._lowering.importer import is_tangent
from hotpass._lowering.importer.examples import has_tensor_type
from hotpass._lowering.importer.operators import CALL_FORWARD
from hotpass._lowering.output_uses import find_output_uses
from hotpass._lowering.strides import eager_strides
from hotpass._lowering.unused_outputs import backward_effects, check_effects
from hotpass._runtime.autograd_node import Layout, View
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.eager_rerun import rereads_writes
from hotpass._runtime.saved_objects import SavingObjects, has_objects

_SETTINGS = {
    "backward_pass_autocast": "off",  # as in eager, where backward runs outside autocast
    "donated_buffer": False,  # or a later `retain_graph=True` raises
    "enable_autograd_cache": False,
    "unlift_effect_tokens": False,
}
_DECOMPOSITIONS: Any = {
    # Traced as it stands, `zero_` makes its tensor contiguous, which eager does not.
    torch.ops.aten.zero.default: torch.zeros_like,
    # Without a message, it would be dropped as dead code.
    torch.ops.aten._assert_async.default: lambda x: torch._assert_async(x, "an assertion failed"),
    # Its size would be guessed from a run on zeros. The derivative of `index_fill` calls it.
    torch.ops.aten._unique.default: lambda *args: torch.ops.aten._unique2(*args)[:2],
}
_OWN_OUTPUTS = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)


@dataclass
class Lowered:
    """What AOTAutograd made of a Dynamo graph."""

    traced: Traced
    compiled: Compiled
    layout: Layout | None  # None if only `wrapped` can present the results as eager does
    wrapped: Callable[..., Any]
    only_reads_inputs: bool  # those that need a gradient reach the graph as they are, to be read
    written: tuple[int, ...]  # the inputs that it may write into
    is_merged: bool  # it takes the base of inputs that may overlap, and makes them again from that


def lower(
    graph: GraphModule, inputs: Sequence[Any], compile: Callable[[Traced], Compiled]
) -> Lowered:
    """Traces `graph` down to ATen, with its backward if it has one, and compiles the result."""
    # Importing it takes half a second, which a restart does not have to spend.
    from torch._functorch.aot_autograd import aot_module_simplified

    handover: Any = _Handover(compile, eager_rng.is_chosen(graph))
    with (
        config.patch(_SETTINGS),  # type: ignore[attr-defined]
        eager_strides(TracingContext.get().fake_mode),
        _floats_as_they_are(),
        _sizes_from_data(),
        keeping_unused_calls(),
    ):
        wrapped = aot_module_simplified(
            graph,
            inputs,
            fw_compiler=handover.forward,
            bw_compiler=handover.backward,
            inference_compiler=handover.inference,
            partition_fn=handover.partition,
            decompositions=_DECOMPOSITIONS,
            keep_inference_input_mutations=_core_can_write_inputs(graph),
        )
    layout = _layout(handover.traced, handover.metadata, len(inputs))
    return Lowered(
        handover.traced,
        handover.compiled,
        layout,
        adapt_function(
            wrapped, graph, handover.metadata, None if layout else find_output_uses(graph)
        ),
        _only_reads_inputs(handover.traced, handover.metadata, len(inputs)),
        _written(handover.traced, handover.metadata, len(inputs)),
        _is_merged(handover.traced),
    )


def trace(graph: GraphModule, inputs: Sequence[Any]) -> tuple[Traced, Layout | None]:
    """Traces `graph` as `lower` does, and compiles nothing."""
    unused: Any = SimpleNamespace(saved_tensors=0, saved_sizes=0, forward=None, backward=None)
    lowered = lower(graph, inputs, lambda traced: unused)
    return lowered.traced, lowered.layout


def _core_can_write_inputs(graph: GraphModule) -> bool:
    """If not, as with complex numbers, AOTAutograd's wrapper makes the writes."""
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return all(_is_typed(x) for x in tensors if x.is_inference() or x._version > 0)


def _is_typed(value: Any) -> bool:
    if is_traceable_wrapper_subclass(value):
        return all(_is_typed(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return not isinstance(value, torch.Tensor) or has_tensor_type(value)


def _floats_as_they_are() -> contextlib.AbstractContextManager[Any]:
    """Keeps a Python float that has been seen to change as an input, whatever is done with it.

    Torch would make a tensor of it for a few operators, and compile each value anew for the rest.
    That is still wanted under `dynamic=True`, where even a norm's epsilon starts as a symbol.
    """
    if not torch._dynamo.config.assume_static_by_default:
        return contextlib.nullcontext()
    return mock.patch.object(graph_compile, "_apply_tensorify_python_scalars", lambda graph: None)


def _sizes_from_data() -> contextlib.AbstractContextManager[Any]:
    """A derivative may need them where forward has none: `x[mask] = y` reads `gradient[mask]`."""
    shapes = shape_env()
    settings = replace(
        shapes.settings, allow_dynamic_output_shape_ops=True, allow_scalar_outputs=True
    )
    return mock.patch.object(shapes, "settings", settings)


class _Handover:
    """The callbacks that AOTAutograd makes in the course of one graph."""

    traced: Traced
    compiled: Compiled
    metadata: Any

    def __init__(self, compile: Callable[[Traced], Compiled], keeps_draws: bool) -> None:
        self._compile, self._keeps_draws = compile, keeps_draws

    def _take(self, traced: Traced) -> None:
        check_effects(traced)
        if self._keeps_draws:
            eager_rng.rewrite_draws(traced.graph)
        multiply_as_pairs(traced.graph)
        self.traced, self.compiled = traced, self._compile(traced)

    def partition(
        self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._take(Traced(joint.graph, num_fwd_outputs))
        if has_objects(joint.graph):
            self.compiled = SavingObjects(self.compiled)
        if has_subclasses(self.traced):
            self.compiled = WithSubclasses(self.compiled, self.traced)
        return _forward_stub(self.traced, self.compiled), _backward_stub(self.traced)

    def inference(self, graph: GraphModule, inputs: Any) -> Any:
        self._take(Traced(graph.graph, None))
        return self.forward(graph, inputs)

    def forward(self, stub: GraphModule, inputs: Any) -> Any:
        self.metadata = TracingContext.get().fw_metadata
        # The core's outputs are not views. Rewrapping one would lose its version counter.
        self.metadata.unsafe_view_out_indices, self.metadata.num_unsafe_view_outputs = [], 0
        self.metadata.bw_donated_idxs = []  # left unset, it makes `retain_graph=True` raise
        return _boxed(_with_storages_cut(self.compiled.forward, self.traced))

    def backward(self, stub: GraphModule, inputs: Any) -> Any:
        return _boxed(self.compiled.backward)


def _boxed(function: Callable[[list[Any]], list[Any]]) -> Any:
    def call(args: list[Any]) -> list[Any]:
        with torch._C._DisableAutocast():
            return function(args)

    boxed: Any = torch.compiler.disable(call)
    boxed._boxed_call = True
    return boxed


def _with_storages_cut(forward: Callable[[list[Any]], list[Any]], traced: Traced) -> Any:
    """Torch 2.11 passes a whole storage for merged inputs, but may trace only the part in use."""
    lengths = {
        i: length
        for i, node in enumerate(_primals(traced))
        if isinstance(node.meta.get("desc"), SyntheticBaseAOTInput)
        and isinstance(length := node.meta["val"].numel(), int)
    }

    def call(args: list[Any]) -> list[Any]:
        for i, length in lengths.items():
            args[i] = args[i][:length]
        return forward(args)

    return call if lengths else forward


def _forward_stub(traced: Traced, compiled: Compiled) -> GraphModule:
    # Static sizes spare AOTAutograd from marking each saved tensor as dynamic on every call.
    fake_mode: Any = TracingContext.get().fake_mode
    with fake_mode:
        tensor = torch.empty(0)
    size = torch.SymInt(SymNode(sympy.Integer(2), fake_mode.shape_env, int, 2))
    returned = [getattr(o, "meta", {}).get("val") for o in traced.outputs[: traced.returns]]
    return _stub([*returned, *[tensor] * compiled.saved_tensors, *[size] * compiled.saved_sizes])


def _backward_stub(traced: Traced) -> GraphModule:
    # All that is read from it is which gradients are absent.
    return _stub([None if o is None else 0 for o in traced.gradients])


def _stub(values: list[Any]) -> GraphModule:
    """A graph that returns `values`. It is inspected and never run."""
    graph = Graph()
    outputs = []
    for index, value in enumerate(values):
        node = None if value is None else graph.placeholder(f"value_{index}")
        if node is not None:
            node.meta["val"] = value
        outputs.append(node)
    graph.output(outputs)
    return _LazyGraphModule({}, graph)


def _primals(traced: Traced) -> list[Node]:
    return [node for node in traced.graph.find_nodes(op="placeholder") if not is_tangent(node)]


def _takes_plain_inputs(traced: Traced, count: int) -> bool:
    described = [node.meta.get("desc") for node in _primals(traced)]
    return described == list(map(PlainAOTInput, range(count)))


def _is_merged(traced: Traced) -> bool:
    bases = (SyntheticBaseAOTInput, ViewBaseAOTInput)
    return any(isinstance(node.meta.get("desc"), bases) for node in _primals(traced))


def _only_reads_inputs(traced: Traced, metadata: Any, count: int) -> bool:
    if not _takes_plain_inputs(traced, count) or has_subclasses(traced):
        return False
    shown = (OutputType.alias_of_input, OutputType.is_input)
    exposed = [info.base_idx for info in metadata.output_info if info.output_type in shown]
    changed = metadata.mutated_inp_runtime_indices
    return not any(metadata.input_info[i].requires_grad for i in (*exposed, *changed))


def _written(traced: Traced, metadata: Any, count: int) -> tuple[int, ...]:
    written = tuple(i for i, info in enumerate(metadata.input_info) if info.mutates_data)
    written += _written_by_layers(traced)
    # Where AOTAutograd has merged or unpacked inputs, its positions are not Dynamo's.
    return tuple(range(count)) if written and not _takes_plain_inputs(traced, count) else written


def _layer_calls(traced: Traced) -> list[Node]:
    return list(traced.graph.find_nodes(op="call_function", target=CALL_FORWARD))


def _written_by_layers(traced: Traced) -> tuple[int, ...]:
    """The inputs that layer functions write into, such as the statistics of batch norm."""
    positions = {node: i for i, node in enumerate(_primals(traced))}
    calls: list[Any] = _layer_calls(traced)
    return tuple(positions[call.args[1][i]] for call in calls for i in call.kwargs["written"])


def _layout(traced: Traced, metadata: Any, input_count: int) -> Layout | None:
    """Describes a graph whose inputs and outputs are those of the Dynamo graph, one for one."""
    primals, outputs = _primals(traced), metadata.output_info
    hidden = metadata.num_intermediate_bases
    if (
        not _takes_plain_inputs(traced, input_count)
        or len(traced.outputs[: traced.returns]) != len(outputs) + hidden
        or has_subclasses(traced)
        or metadata.num_mutated_inp_runtime_indices
        or metadata.num_backward_tokens
        or metadata.grad_enabled_mutation is not None
    ):
        return None
    aliasing = [i for i, info in enumerate(outputs) if info.output_type not in _OWN_OUTPUTS]
    views = [view for i in aliasing if (view := _view(i, traced, metadata, primals))]
    if len(views) != len(aliasing):
        return None
    trains, gradients = traced.returns is not None, traced.gradients
    own = [i for i, info in enumerate(outputs) if info.requires_grad and i not in aliasing]
    unreached = (
        i for i, g in enumerate(gradients) if g is None and metadata.input_info[i].requires_grad
    )
    return Layout(
        outputs=len(outputs) + hidden,
        hidden=hidden,
        differentiable=(*own, *range(len(outputs), len(outputs) + hidden)) if trains else (),
        views=tuple(views),
        mutated=(
            *metadata.mutated_graph_handled_indices_seen_by_autograd,
            *_written_by_layers(traced),
        ),
        # With every input detached, the outputs would not require a gradient as they do in eager.
        unreached=tuple(unreached) if any(g is not None for g in gradients) else (),
        written=_written(traced, metadata, input_count),
        rereads=rereads_writes(traced.graph, traced.outputs[: traced.returns])
        or any(call.kwargs["rereads"] for call in _layer_calls(traced)),
        writes_in_backward=bool(backward_effects(traced)),
    )


def _view(output: int, traced: Traced, metadata: Any, primals: list[Node]) -> View | None:
    """Describes an output that is a plain view of another one, or of an input that is only read."""
    info = metadata.output_info[output]
    if info.output_type == OutputType.is_input:
        return View(output, info.base_idx, info.requires_grad, is_base=True)
    if info.output_type == OutputType.alias_of_input:
        if metadata.input_info[info.base_idx].mutates_data:
            return None
        index, base = info.base_idx, primals[info.base_idx]
    elif info.output_type == OutputType.alias_of_intermediate_base_is_user_output:
        index, base = len(primals) + info.base_idx, traced.outputs[info.base_idx]
    else:
        position = len(metadata.output_info) + info.base_idx  # of a hidden output
        index, base = len(primals) + position, traced.outputs[position]
    tensors = [node.meta.get("val") for node in (base, traced.outputs[output])]
    if not all(map(has_tensor_type, tensors)) or tensors[0].dtype != tensors[1].dtype:
        return None
    if info.requires_grad and _is_restrided(traced.outputs[output], base):
        return None
    return View(output, index, info.requires_grad)


def _is_restrided(view: Node, base: Node) -> bool:
    """Whether `as_strided` leads to `view`, which may then show elements that get no gradient."""
    while view is not base and view.all_input_nodes:
        if view.target is torch.ops.aten.as_strided.default:
            return True
        view = view.all_input_nodes[0]
    return False
