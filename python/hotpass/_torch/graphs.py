"""Takes one Dynamo graph to something that runs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from hotpass._budget import Budget
from hotpass._errors import BudgetError, fall_back
from hotpass._torch import aot
from hotpass._torch.attention import substitute_attention
from hotpass._torch.blocks.functions import blocks_in, opaque_blocks
from hotpass._torch.budget import GraphBudget
from hotpass._torch.check import Checked
from hotpass._torch.core import Compiled, build, compile_main, shape_env
from hotpass._torch.importer import Module
from hotpass._torch.importer.calls import attribute
from hotpass._torch.lines import line_of_graph
from hotpass._torch.relay import Relays
from hotpass._torch.settings import compiling
from hotpass._torch.step import Step
from hotpass._torch.trace_cache import Trace, TraceCache

# The bodies of other higher-order operators, such as `cond`, are kept and run as Python.
_TRACED_THROUGH = ("autograd_function_apply", "invoke_subgraph", "tag_activation_checkpoint")


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    check: bool = False,
    budget: Budget | None = None,
    retry_on: tuple[type[Exception], ...] = (),
) -> Callable[..., Any]:
    """Compiles `graph`. If that fails, returns it as it is, to run eagerly.

    The exceptions in `retry_on` pass instead, for the caller to trace the frame again.
    """
    passed_on: tuple[type[Exception], ...] = (RestartAnalysis, BudgetError, *retry_on)
    try:
        with compiling():
            for part in _parts(graph):
                _inline_regions(part)
                substitute_attention(part)
            if check:
                return _compile_checked(graph, inputs)
            return _compile(graph, inputs, GraphBudget(budget, graph, inputs) if budget else None)
    except passed_on:
        raise
    except Exception as error:
        fall_back(line_of_graph(graph), error)
        return graph.forward


def _compile(
    graph: GraphModule, inputs: Sequence[Any], budget: GraphBudget | None
) -> Callable[..., Any]:
    cache, relays = TraceCache(graph), Relays(inputs)

    def built(trace: Trace) -> Compiled:
        return relays.adapt(build(trace.text, trace.objects, budget))

    def runner(trace: Trace, executable: Compiled) -> Callable[..., Any]:
        step = Step(executable, trace.layout, graph)
        run = step.run if budget is None else budget.follow(step, lambda: built(trace))
        return relays.around(run, trace.only_reads_inputs)

    if trace := cache.load():
        return runner(trace, built(trace))

    module = Module(shape_env())
    with opaque_blocks(graph, module) as functions:
        lowered = aot.lower(graph, inputs, lambda t: relays.adapt(compile_main(module, t, budget)))
    if lowered.layout is None:
        return relays.around(lowered.wrapped, lowered.only_reads_inputs)
    repeatable = lowered.layout.repeatable and all(f.repeatable for f in functions)
    layout = dataclasses.replace(lowered.layout, repeatable=repeatable)
    trace = Trace(module.text(), module.objects, layout, lowered.only_reads_inputs)
    cache.store(trace)
    return runner(trace, lowered.compiled)


def _compile_checked(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The check runs the whole ATen graph in eager, so it can use neither blocks nor the cache."""
    lowered = aot.lower(graph, inputs, functools.partial(Checked, shape_env()))
    if lowered.layout is None:
        return lowered.wrapped
    return Step(lowered.compiled, lowered.layout, graph).run


def _parts(graph: GraphModule) -> list[GraphModule]:
    """A graph, and the graphs in it that AOTAutograd traces into its own, at any depth."""
    inner = [block.graph for block in blocks_in(graph)]
    for node in graph.graph.find_nodes(op="get_attr"):
        is_traced_through = any(str(user.target) in _TRACED_THROUGH for user in node.users)
        if is_traced_through and isinstance(body := attribute(node), GraphModule):
            inner.append(body)
    return [graph, *(part for body in inner for part in _parts(body))]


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
