"""Moves the nodes that one module's call has added to a graph into a layer graph of their own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._capture.layers.values import NotReusable
from hotpass._compat.nodes import example, version
from hotpass._lowering.layer_graph import LayerGraph, TensorSpec, is_plain
from hotpass._runtime.overlaps import storage_of


def nodes_after(last: Node) -> list[Node]:
    """The nodes, other than inputs, that have been added to a graph since `last`."""
    nodes = []
    while (last := last.next).op != "root":
        nodes.append(last)
    return [node for node in nodes if node.op != "placeholder"]


class Span:
    """The nodes that Dynamo adds to a graph from now until `close`."""

    nodes: list[Node]
    inputs: list[Node]  # what the nodes use from outside: tensors, then sizes

    def __init__(self, output: Any) -> None:
        self._output = output
        self._versions = {node: version(node) for node in output.graph.nodes}

    def close(self, leaving_out: Iterable[Node]) -> None:
        others = {*self._versions, *leaving_out}
        self.nodes = [
            n for n in self._output.graph.nodes if n not in others and n.op != "placeholder"
        ]
        inside = set(self.nodes)
        used = {i: None for node in self.nodes for i in node.all_input_nodes if i not in inside}
        self.inputs = sorted(used, key=lambda node: not isinstance(example(node), torch.Tensor))

    def outline(self, outputs: list[Node]) -> LayerGraph:
        """A layer graph that computes `outputs` as these nodes do."""
        self._check_inputs()
        self._check_outputs(outputs)
        self._check_nodes()
        inputs = [TensorSpec.of(x) if is_plain(x) else x for x in map(example, self.inputs)]
        return LayerGraph(self._copy(outputs), inputs, [TensorSpec.of(example(n)) for n in outputs])

    def erase(self) -> None:
        for node in reversed(self.nodes):
            self._output.remove_node(node)

    def _check_inputs(self) -> None:
        values = list(map(example, self.inputs))
        if not any(map(is_plain, values)):
            raise NotReusable("it takes no tensor")
        for node, value in zip(self.inputs, values, strict=True):
            if not (is_plain(value) or isinstance(value, torch.SymInt)):
                raise NotReusable("it takes something other than plain tensors and sizes")
            if has_free_unbacked_symbols(value):
                raise NotReusable("the size of an input depends on data")
            if node in self._versions and version(node) != self._versions[node]:
                raise NotReusable("it writes into an input")

    def _check_outputs(self, outputs: Sequence[Node]) -> None:
        values = list(map(example, outputs))
        if not outputs or not set(outputs) <= set(self.nodes) or not all(map(is_plain, values)):
            raise NotReusable("its outputs are not plain tensors of its own")
        taken = {storage_of(x) for x in map(example, self.inputs) if is_plain(x)}
        if len(taken | set(map(storage_of, values))) != len(taken) + len(values):
            raise NotReusable("an output shares memory with an input or another output")
        if not all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, values)):
            raise NotReusable("an output has gaps or overlaps")

    def _check_nodes(self) -> None:
        if any(node.meta.get("unbacked_bindings") for node in self.nodes):
            raise NotReusable("a value in it depends on data")
        inside = set(self.nodes)
        symbolic = (variables.TensorVariable, variables.SymNodeVariable)
        for cached in _cached_variables(self._output):
            if issubclass(type(cached), symbolic) and cached.proxy.node in inside:
                raise NotReusable("Dynamo may use one of its nodes again")

    def _copy(self, outputs: list[Node]) -> GraphModule:
        graph = Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        for node, copy in copies.items():
            copy.meta["example_value"] = example(node)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        names = (str(node.target) for node in self.nodes if node.op in ("get_attr", "call_module"))
        return _LazyGraphModule({name: self._output.get_submodule(name) for name in names}, graph)


def _cached_variables(output: Any) -> list[Any]:
    cache = output.variable_tracker_cache
    cached = [*getattr(cache, "cache", cache).values(), *output.unspec_variable_map.values()]
    return [variable.unwrap() for variable in cached]
