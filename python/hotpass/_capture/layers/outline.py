"""Moves the nodes that one module's call has added to a graph into a layer graph of their own."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._capture.layers.values import NotReusable
from hotpass._compat.nodes import example, version
from hotpass._lowering.graph_tokens import tokens
from hotpass._lowering.layer_graph import (
    LayerGraph,
    TensorSpec,
    ViewSpec,
    has_offset,
    inner_tensors,
    is_mesh,
    is_plain,
    spec_of,
)
from hotpass._runtime.overlaps import storage_of

_ACCUMULATING = (operator.iadd, operator.isub, "add_", "sub_")
_STORAGE = re.compile(r"as_strided|storage|data_ptr|\bset_|resize_|\b_base")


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
        self._accumulations: list[Node] = []

    def accumulations(self, arguments: Sequence[Node], results: Iterable[Any]) -> list[Node]:
        """Finds each `argument += value` into a tensor that the span does not use otherwise.

        Those nodes are no part of the layer graph. The variables among `results` that they have
        given come to name the argument, which is the same tensor.
        """
        for argument in arguments:
            users = [user for user in argument.users if user not in self._versions]
            if len(users) == 1 and users[0].target in _ACCUMULATING and not users[0].users:
                (node,) = users
                if (
                    node.args[0] is argument
                    and [*node.args] == node.all_input_nodes
                    and not node.kwargs
                ):
                    self._accumulations.append(node)
        for variable in results:
            if (
                type(variable) is variables.TensorVariable
                and variable.proxy.node in self._accumulations
            ):
                variable.proxy = torch.fx.Proxy(
                    variable.proxy.node.all_input_nodes[0], variable.proxy.tracer
                )
        return self._accumulations

    def close(self, leaving_out: Iterable[Node]) -> None:
        others = {*self._versions, *leaving_out, *self._accumulations}
        self.nodes = [
            n for n in self._output.graph.nodes if n not in others and n.op != "placeholder"
        ]
        inside = set(self.nodes)
        used = {i: None for node in self.nodes for i in node.all_input_nodes if i not in inside}
        self.inputs = sorted(used, key=lambda node: not isinstance(example(node), torch.Tensor))

    def check(self, outputs: Sequence[Node]) -> None:
        """Raises `NotReusable` unless a layer graph can compute `outputs` as these nodes do."""
        self._check_inputs()
        self._check_outputs(outputs)
        self._check_nodes()

    def floats(self) -> list[float]:
        """The floats among the nodes' arguments that `outline` could make inputs of."""
        return list(_floats_in(self.nodes, self._output.get_submodule))

    def outline(self, outputs: list[Node], floats: list[float]) -> LayerGraph:
        """The layer graph. It takes `floats`, which are among `self.floats()`, as inputs too."""
        body = self._copy(outputs)
        _lift_floats(body, floats)
        inputs = [spec_of(x) or x for x in map(example, self.inputs)]
        written = [i for i, node in enumerate(self.inputs) if self._is_written(node)]
        results = [TensorSpec.of(example(node)) for node in outputs]
        return LayerGraph(body, inputs, results, _views(outputs), written, self._reads_storage())

    def erase(self) -> None:
        for node in reversed([*self.nodes, *self._accumulations]):
            self._output.remove_node(node)

    def _is_written(self, node: Node) -> bool:
        if node not in self._versions:  # the layer has made new inputs of the graph
            inputs = self._output.graph.find_nodes(op="placeholder")
            tensors = (n for n in inputs if isinstance(example(n), torch.Tensor))
            first = zip(
                tensors, self._output.root_tracer._input_versions_at_beginning, strict=False
            )
            self._versions = {**dict(first), **self._versions}
        return version(node) not in (None, self._versions.get(node))

    def _reads_storage(self) -> bool:
        """Whether it matters where in their storages the inputs begin."""
        bodies = [self._output.get_submodule(n.target) for n in self.nodes if n.op == "get_attr"]
        callees = [node.target for node in self.nodes]
        callees += [
            token for body in bodies if isinstance(body, GraphModule) for token in tokens(body)
        ]
        return any(
            callee.reads_storage if isinstance(callee, LayerGraph) else _STORAGE.search(str(callee))
            for callee in callees
        )

    def _check_inputs(self) -> None:
        values = list(map(example, self.inputs))
        if not any(map(spec_of, values)):
            raise NotReusable("it takes no tensor")
        for node, value in zip(self.inputs, values, strict=True):
            if is_mesh(value):
                continue
            if not (spec_of(value) or isinstance(value, torch.SymInt)):
                raise NotReusable("it takes something other than dense tensors and sizes")
            if has_free_unbacked_symbols(value):
                raise NotReusable("the size of an input depends on data")
            is_buffer = node.op == "placeholder" and not getattr(value, "requires_grad", False)
            if self._is_written(node) and not is_buffer:
                raise NotReusable("it writes into an input")
        if any(map(has_offset, values)) and self._reads_storage():
            raise NotReusable("it looks at the storage of a view")

    def _check_outputs(self, outputs: Sequence[Node]) -> None:
        values = list(map(example, outputs))
        views = _views(outputs)
        wholes = {i: x for i, x in enumerate(values) if i not in views}
        wholes |= {view.base: values[i]._base for i, view in views.items()}
        parts = [part for value in wholes.values() for part in inner_tensors(value)]
        is_own = outputs and set(outputs) <= set(self.nodes)
        if not (is_own and all(map(spec_of, values)) and all(map(is_plain, parts))):
            raise NotReusable("its outputs are not dense tensors of its own")
        taken = {storage_of(x) for node in self.inputs for x in inner_tensors(example(node))}
        if len(taken | set(map(storage_of, parts))) != len(taken) + len(parts):
            raise NotReusable("an output shares memory with an input or another output")
        if not all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, parts)):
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


def _views(outputs: Sequence[Node]) -> dict[int, ViewSpec]:
    """The outputs that are only a part of a new tensor, or that share one with another output."""
    values = list(map(example, outputs))
    wholes = [x._base if _is_ordinary_view(x) else x for x in values]
    views = {}
    for i, (value, whole) in enumerate(zip(values, wholes, strict=True)):
        sharers = [k for k, other in enumerate(wholes) if other is whole]
        if value is not whole and (len(sharers) > 1 or not _is_dense(value)):
            base = next((k for k in sharers if values[k] is whole), sharers[0])
            views[i] = ViewSpec(base, TensorSpec.of(whole), value.storage_offset())
    return views


def _is_ordinary_view(value: Any) -> bool:
    base: Any = getattr(value, "_base", None)
    return (
        is_plain(base)
        and type(value) is type(base)
        and (value.dtype, value.requires_grad) == (base.dtype, base.requires_grad)
    )


def _is_dense(value: Any) -> bool:
    return is_plain(value) and torch._prims_common.is_non_overlapping_and_dense_or_false(value)


def _checkpoint_body(node: Node, find: Callable[[str], Any]) -> GraphModule | None:
    if node.target is not torch.ops.higher_order.tag_activation_checkpoint:
        return None
    body: GraphModule = find(str(node.all_input_nodes[0].target))
    return body


def _floats_in(nodes: Iterable[Node], find: Callable[[str], Any]) -> Iterator[float]:
    for node in nodes:
        if (body := _checkpoint_body(node, find)) is not None:
            yield from _floats_in(body.graph.nodes, body.get_submodule)
        elif not isinstance(node.target, LayerGraph):
            yield from (x for x in (*node.args, *node.kwargs.values()) if type(x) is float)


def _lift_floats(module: GraphModule, floats: list[float]) -> None:
    """Adds an input for each of `floats`, in place of that very object."""
    if not floats:
        return
    graph, inputs = module.graph, {}
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        for index, number in enumerate(floats):
            inputs[id(number)] = graph.placeholder(f"float_{index}")
            inputs[id(number)].meta["example_value"] = number
    for node in graph.nodes:
        if (body := _checkpoint_body(node, module.get_submodule)) is not None:
            _lift_floats(body, floats)
            node.args = (*node.args, *floats)
        node.args = tuple(inputs.get(id(x), x) for x in node.args)
        node.kwargs = {name: inputs.get(id(x), x) for name, x in node.kwargs.items()}
    module.recompile()


def _cached_variables(output: Any) -> list[Any]:
    cache = output.variable_tracker_cache
    cached = [*getattr(cache, "cache", cache).values(), *output.unspec_variable_map.values()]
    return [variable.unwrap() for variable in cached]
