"""Takes one Dynamo graph to something that runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from hotpass._errors import fall_back
from hotpass._executable import Executable
from hotpass._progress import progress
from hotpass._torch import aot
from hotpass._torch.attention import substitute_attention
from hotpass._torch.importer import Module, write_function
from hotpass._torch.lines import line_of_graph
from hotpass._torch.step import Step


def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compiles `graph`. If that fails, returns it as it is, to run eagerly."""
    try:
        with progress():
            return _compile(graph, inputs)
    except RestartAnalysis:
        raise  # Dynamo traces again, with what it has learned
    except Exception as error:
        fall_back(line_of_graph(graph), error)
        return graph.forward


def _compile(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    fake_mode: Any = TracingContext.get().fake_mode
    module = Module(fake_mode.shape_env)
    executables = []

    def compile_main(traced: aot.Traced) -> Executable:
        write_function(module, "main", traced.graph, traced.returns)
        executables.append(_build(module.text(), module.objects))
        return executables[0]

    _inline_regions(graph)
    substitute_attention(graph)
    lowered = aot.lower(graph, inputs, compile_main)
    if lowered.layout is None:
        return lowered.wrapped
    return Step(executables[0], lowered.layout, graph).run


def _inline_regions(graph: GraphModule) -> None:
    """Makes plain calls of `nested_compile_region`s, which AOTAutograd would split on its own."""
    target = torch.ops.higher_order.invoke_subgraph
    for module in graph.modules():
        if isinstance(module, GraphModule):
            calls = module.graph.find_nodes(op="call_function", target=target)
            for node in calls:
                node.target = _call_region
            if calls:
                module.recompile()


def _call_region(region: GraphModule, name: str, *operands: Any) -> Any:
    return region(*operands)


def _build(text: str, objects: Sequence[object]) -> Executable:
    with unset_fake_temporarily(), torch._C._DisablePythonDispatcher():
        executable = Executable(text, objects)
        executable.prepare()
    return executable
