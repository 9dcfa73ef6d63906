"""Takes one Dynamo graph to something that runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from hotpass._compat.table import TRACE_CACHE
from hotpass._lowering import aot, corrections, eager_rng, precompile, sharding
from hotpass._lowering.attention import substitute_attention
from hotpass._lowering.claims import Order
from hotpass._lowering.core import Traced, build, compile_main, shape_env
from hotpass._lowering.guards import guard_current_device, guard_functionals
from hotpass._lowering.importer import Module, write_function
from hotpass._lowering.importer.calls import attribute
from hotpass._lowering.importer.examples import has_tensor_type
from hotpass._lowering.layer_functions import layer_graphs_in, opaque_layers
from hotpass._lowering.output_uses import find_output_uses
from hotpass._lowering.substitutes import substitute_operators
from hotpass._lowering.trace_cache import Trace, TraceCache
from hotpass._lowering.unused_outputs import backward_effects
from hotpass._runtime.activation_share import ActivationShare
from hotpass._runtime.autograd_node import CompiledGraph, Layout
from hotpass._runtime.backward_pass import note_hooks
from hotpass._runtime.budget import GraphBudget
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.executable import Executable
from hotpass._runtime.gradient_buckets import GradientBuckets
from hotpass._runtime.overlaps import guard_overlaps
from hotpass._support.history import GraphRecord

# The bodies of other higher-order operators, such as `cond`, are kept and run as Python.
_TRACED_THROUGH = ("autograd_function_apply", "invoke_subgraph", "tag_activation_checkpoint")


def rewrite(graph: GraphModule, inputs: Sequence[Any], order: Order, *, check_ranks: bool) -> None:
    """Makes the changes that must come before AOTAutograd, in place."""
    parts = parts_of(graph)
    guard_current_device(parts)
    guard_functionals(parts)
    corrections.check_strided_views(graph)
    eager_rng.choose_variant(parts, inputs)
    # Our attention has no second derivative, and none in forward mode.
    needs_other_derivatives = corrections.takes_gradients(graph) or corrections.has_tangents(graph)
    for part in parts:
        _inline_regions(part)
        corrections.check_classes(part)
        corrections.check_resizes(part)
        corrections.keep_between_windows(part)
        if check_ranks:
            corrections.check_ranks(part)
        else:
            corrections.refuse_rank_from_data(part)
        corrections.differentiate_backwards(part)
        corrections.mark_backwards(part)
        if order is None:  # else an executor of the user's may want those operators
            substitute_operators(part)
        if (order is None or "attention" in order) and not needs_other_derivatives:
            substitute_attention(part)
    if any(map(corrections.own_function_calls, parts)):
        corrections.seal_outputs(graph)


def lower(
    graph: GraphModule,
    inputs: Sequence[Any],
    budget: GraphBudget | None,
    order: Order,
    record: GraphRecord,
    *,
    float8: bool = False,
) -> Callable[..., Any]:
    cache, sharded = (
        TraceCache(graph, float8=float8, enabled=order is None and TRACE_CACHE.is_on),
        sharding.weights_among(inputs, budget),
    )
    note_hooks(inputs)
    buckets = sharded or GradientBuckets(inputs)
    fitting = sharded or budget or ActivationShare.configured(graph, inputs)
    record.is_sharded = sharded is not None

    def built(trace: Trace) -> Compiled:
        record.executable = build(trace.text, trace.objects, fitting, order, float8)
        return buckets.adapt(record.executable)

    def compiled(traced: Traced) -> Compiled:
        if sharded is not None:
            sharded.follow(traced)
        record.executable = compile_main(module, traced, fitting)
        return buckets.adapt(record.executable)

    def runner(trace: Trace, executable: Compiled) -> Callable[..., Any]:
        if sharded is not None:  # running the graph again would find its weights gone
            sharded.refuse_writes(trace.layout.written)
            uses = find_output_uses(graph)
            return CompiledGraph(executable, trace.layout, graph, uses, repeatable=False).run
        compiled_graph = make_compiled_graph(executable, trace.layout, graph, record)
        run = (
            compiled_graph.run
            if budget is None
            else budget.follow(compiled_graph, lambda: built(trace))
        )
        run = buckets.around(run, trace.only_reads_inputs)
        return guard_overlaps(run, graph, inputs, trace.layout.written)

    trace = cache.load()
    ahead = precompile.finish(cache.key if fitting is None else None, trace)
    if trace is not None:
        record.is_from_cache, record.executable = True, ahead
        return runner(trace, built(trace) if ahead is None else buckets.adapt(ahead))

    module = Module(shape_env(), order, float8)
    with opaque_layers(graph, module):
        lowered = aot.lower(graph, inputs, compiled)
    if lowered.layout is None:
        run = buckets.around(lowered.wrapped, lowered.only_reads_inputs)
        if sharded:
            return run
        return guard_overlaps(run, graph, inputs, lowered.written, is_merged=lowered.is_merged)
    trace = Trace(module.text(), module.objects, lowered.layout, lowered.only_reads_inputs, float8)
    cache.store(trace)
    return runner(trace, lowered.compiled)


@dataclass(frozen=True)
class Compiler:
    """The two ends of `lower`, for a caller that puts several traces into one module."""

    order: Order
    float8: bool

    def trace(self, graph: GraphModule, inputs: Sequence[Any]) -> tuple[Trace | None, bool]:
        """None unless plain tensors go in and out. Also gives whether it was cached."""
        cache = TraceCache(
            graph, float8=self.float8, enabled=self.order is None and TRACE_CACHE.is_on
        )
        if (trace := cache.load()) is not None:
            return trace, True
        module = self.new_module()
        with opaque_layers(graph, module):
            traced, layout = aot.trace(graph, inputs)
            gradients = (node.meta["val"] for node in traced.gradients if node is not None)
            if layout is None or not all(map(has_tensor_type, gradients)):
                return None, False
            if traced.returns is None:
                layout = replace(layout, writes_in_backward=False)
                for write in backward_effects(traced):  # torch tags them so in any graph
                    del write.meta["partitioner_tag"]
            module.functions.append(write_function(module, "main", traced.graph, traced.returns))
        trace = Trace(module.text(), module.objects, layout, False, self.float8)
        cache.store(trace)
        return trace, False

    def new_module(self) -> Module:
        return Module(shape_env(), self.order, self.float8)

    def build(self, text: str, objects: Sequence[object]) -> Executable:
        return build(text, objects, None, self.order, self.float8)


def make_compiled_graph(
    compiled: Compiled, layout: Layout, graph: GraphModule, record: GraphRecord
) -> CompiledGraph:
    core = record.executable
    assert core is not None
    uses = find_output_uses(graph)
    return CompiledGraph(
        compiled, layout, graph, uses, not core.draws_in_attention, core.randomness
    )


def parts_of(graph: GraphModule) -> list[GraphModule]:
    """A graph, and the graphs in it that AOTAutograd traces into its own, at any depth."""
    inner = [layer.body for layer in layer_graphs_in(graph)]
    for node in graph.graph.find_nodes(op="get_attr"):
        is_traced_through = any(str(user.target) in _TRACED_THROUGH for user in node.users)
        if is_traced_through and isinstance(body := attribute(node), GraphModule):
            inner.append(body)
    return [graph, *(part for body in inner for part in parts_of(body))]


def _inline_regions(graph: GraphModule) -> None:
    """Makes plain calls of `nested_compile_region`s, which AOTAutograd would split on its own."""
    target = torch.ops.higher_order.invoke_subgraph
    for node in graph.graph.find_nodes(op="call_function", target=target):
        with graph.graph.inserting_before(node):
            call = graph.graph.call_function(_call_region, node.args)
        node.replace_all_uses_with(call, propagate_meta=True)
        graph.graph.erase_node(node)
        graph.recompile()


def _call_region(region: GraphModule, name: str, *operands: Any) -> Any:
    return region(*operands)
