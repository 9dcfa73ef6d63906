"""Takes one Dynamo graph to something that runs."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from hotpass._errors import fall_back
from hotpass._progress import progress
from hotpass._torch import aot
from hotpass._torch.attention import substitute_attention
from hotpass._torch.blocks.functions import blocks_in, opaque_blocks
from hotpass._torch.check import Checked
from hotpass._torch.core import build, compile_main, shape_env
from hotpass._torch.importer import Module
from hotpass._torch.lines import line_of_graph
from hotpass._torch.step import Step
from hotpass._torch.trace_cache import Trace, TraceCache


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], *, check: bool = False
) -> Callable[..., Any]:
    """Compiles `graph`. If that fails, returns it as it is, to run eagerly."""
    try:
        with compiling():
            for part in _parts(graph):
                _inline_regions(part)
                substitute_attention(part)
            return _compile_checked(graph, inputs) if check else _compile(graph, inputs)
    except RestartAnalysis:
        raise  # Dynamo traces again, with what it has learned
    except Exception as error:
        fall_back(line_of_graph(graph), error)
        return graph.forward


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Shows progress, and pauses the garbage collector.

    Tracing makes millions of objects that stay alive, and a seventh of its time would go to
    looking through them.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with progress():
            yield
    finally:
        if was_collecting:
            gc.enable()


def _compile(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    cache = TraceCache(graph)
    if trace := cache.load():
        return Step(build(trace.text, trace.objects), trace.layout, graph).run

    module = Module(shape_env())
    with opaque_blocks(graph, module) as functions:
        lowered = aot.lower(graph, inputs, functools.partial(compile_main, module))
    if lowered.layout is None:
        return lowered.wrapped
    repeatable = lowered.layout.repeatable and all(f.repeatable for f in functions)
    layout = dataclasses.replace(lowered.layout, repeatable=repeatable)
    cache.store(Trace(module.text(), module.objects, layout))
    return Step(lowered.compiled, layout, graph).run


def _compile_checked(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The check runs the whole ATen graph in eager, so it can use neither blocks nor the cache."""
    lowered = aot.lower(graph, inputs, functools.partial(Checked, shape_env()))
    if lowered.layout is None:
        return lowered.wrapped
    return Step(lowered.compiled, lowered.layout, graph).run


def _parts(graph: GraphModule) -> Iterator[GraphModule]:
    """A graph, the bodies of its higher-order operators, and its blocks, at any depth."""
    yield from (module for module in graph.modules() if isinstance(module, GraphModule))
    for block in blocks_in(graph):
        yield from _parts(block.graph)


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
