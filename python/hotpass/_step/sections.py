"""Cuts a Dynamo graph at its operations, and traces the sections between them to IR functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch.amp import autocast_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from hotpass._compat.nodes import example
from hotpass._lowering.core import shape_env
from hotpass._lowering.corrections import takes_gradients
from hotpass._lowering.importer import Module
from hotpass._lowering.importer.body import Body
from hotpass._lowering.importer.examples import SYMBOLIC, has_tensor_type, one_if_known
from hotpass._lowering.layer_graph import TensorSpec, same_sizes, spec_of
from hotpass._lowering.pipeline import Compiler
from hotpass._runtime.overlaps import storage_of
from hotpass._step.functions import Functions, RepeatedModels
from hotpass._step.host import Untraceable
from hotpass._step.operations import Backward, Operation
from hotpass._step.values import Size, Type

_NUMBERS = (int, float, *SYMBOLIC)
_REBINDS = ("set_", "shallow_copy_data_", "resize_storage_bytes_")


@dataclass
class Section:
    """The ordinary nodes between two operations. Nodes are named by their place in the graph."""

    function: str
    inputs: list[int]
    outputs: list[int]
    written: tuple[int, ...]  # these and `reached` count through `inputs`
    loss: Type | None = None  # if a backward follows. It is then one more output, the first
    reached: tuple[int, ...] = ()


@dataclass
class Sections:
    """What is left of a graph once it has been traced. It holds no tensor, real or fake."""

    sequence: list[Section | tuple[Operation, int, list[Any]]] = field(default_factory=list)
    types: dict[int, Type | Size] = field(default_factory=dict)
    same_memory: dict[int, int] = field(default_factory=dict)  # an earlier node of equal layout
    sharing: list[list[int]] = field(default_factory=list)  # views of one tensor that differ
    results: list[int] = field(default_factory=list)
    with_history: set[int] = field(default_factory=set)  # results that require a gradient in eager
    epilogue: Any = None  # makes the graph's outputs of the results
    functions: Functions = field(default_factory=Functions)
    is_from_cache: bool = True


class Place(int):
    """An argument of an operation that is a node of the graph."""


def cut(graph: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Sections:
    try:
        return _Cutter(graph, inputs, compiler).result
    except RestartAnalysis:
        raise
    except Exception as error:  # if the cuts are not to blame, it will come up again without them
        raise Untraceable(f"tracing a part of it raised {error!r}") from error


class _Cutter:
    def __init__(self, graph: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> None:
        self.result, self._graph, self._compiler = Sections(), graph, compiler
        self._body = Body(module := Module(shape_env()))
        self._given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._memory: dict[int, list[Node]] = {}
        self._models = RepeatedModels(graph, compiler, self.result.functions)
        self._has_gradients = self._had_gradients = torch.is_grad_enabled()
        self._autocasts: list[Node] = []
        self._results, self._numbers = self._split_off_epilogue()
        self._places = {node: k for k, node in enumerate(graph.graph.nodes)}
        for node in self._given:
            self._note(node)

        nodes: list[Node] = []
        for node in graph.graph.nodes:
            if isinstance(node.target, Operation):
                nodes = self._add_operation(node, nodes)
            elif node.op.startswith("call_") and node not in self._numbers:
                nodes += [] if self._is_computed_again(node) else [node]
        self._add_section(nodes, None)
        if self._has_gradients != self._had_gradients or self._body.lines:
            raise Untraceable("it changes a mode for good, or has sizes that need Python")
        for node in self._results:
            self.result.results.append(self._places[node])
            if node not in self._given and getattr(example(node), "requires_grad", False):
                self.result.with_history.add(self._places[node])
        self._models.check_sizes()
        self.result.functions.include(module.text(), ())

    def _split_off_epilogue(self) -> tuple[list[Node], set[Node]]:
        """A number that is only returned, such as `loss.item()`, is read after the program."""
        graph, epilogue = self._graph.graph, Graph()
        copies: dict[Node, Node] = {}
        results: list[Node] = []
        for node in graph.find_nodes(op="call_method", target="item"):
            # The tensor may be overwritten in the meantime, unless it only wraps a Python float.
            if node.args[0] not in self._given or has_free_unbacked_symbols(example(node)):
                with graph.inserting_before(node), TracingContext.get().fake_mode:  # type: ignore[union-attr]
                    node.args = (graph.call_method("clone", node.args),)
                    source: Any = example(node.args[0].args[0])  # type: ignore[union-attr]
                    node.args[0].meta["example_value"] = TensorSpec.of(source).empty()  # type: ignore[union-attr]

        def copy(node: Node) -> Node:
            if node not in copies:
                if _is_number(node) and node.op != "placeholder":
                    copies[node] = epilogue.node_copy(node, copy)
                else:
                    with epilogue.inserting_before(_first_call(epilogue)):
                        copies[node] = epilogue.placeholder(f"result_{len(results)}")
                    results.append(node)
                copies[node].meta = {}
            return copies[node]

        epilogue.output(torch.fx.map_arg(graph.output_node().args[0], copy))
        self.result.epilogue = GraphModule({}, epilogue).forward
        numbers: set[Node] = set()
        for node in reversed(graph.nodes):
            if _is_number(node) and all(u.op == "output" or u in numbers for u in node.users):
                numbers.add(node)
        return results, numbers

    def _add_operation(self, node: Node, pending: list[Node]) -> list[Node]:
        """Gives the nodes that are still to be put in a section."""
        operation: Any = node.target
        if isinstance(operation, Backward):
            self._add_section(pending, node)
            return []
        overtakes = operation.can_overtake and all(x in self._given for x in node.all_input_nodes)
        if not overtakes:
            self._add_section(pending, None)
        args = torch.fx.map_arg(node.args, lambda x: Place(self._places[x]))
        self.result.sequence.append((operation, self._places[node], list(args)))
        if isinstance(example(node), torch.Tensor):
            self._note(node)
        return pending if overtakes else []

    def _add_section(self, nodes: list[Node], backward: Node | None) -> None:
        graph, copies, inputs = Graph(), dict[Node, Node](), list[Node]()

        def copy(node: Node) -> Node:
            if node not in copies:
                if node.op == "get_attr" or self._is_computed_again(node):
                    copies[node] = graph.node_copy(node, copy)
                else:
                    with graph.inserting_before(_first_call(graph)):
                        copies[node] = graph.placeholder(node.name)
                    copies[node].meta["example_value"] = example(node)
                    inputs.append(node)
            return copies[node]

        for node in self._given:  # so that each symbol has a value
            if isinstance(example(node), torch.SymInt):
                copy(node)
        if any(getattr(node.target, "__name__", node.target) in _REBINDS for node in nodes):
            raise Untraceable("it gives a tensor other memory, as an assignment to `data` does")
        self._copy_in_modes(nodes, graph, copies, copy)
        loss: Any = backward and backward.args[0]
        inside = set(nodes)
        crossing = [
            node
            for node in nodes
            if node.target not in _MODES and self._is_needed_later(node, inside, backward)
        ]
        outputs = [node for node in crossing if self._note(node)]
        self._refuse_new_histories(nodes, outputs, loss)
        if not (loss or outputs or any(node.target not in _MODES for node in nodes)):
            return
        returned = [graph.call_method("detach", (copies[node],)) for node in outputs]
        if loss is not None:
            if loss not in nodes:
                raise Untraceable("its loss is computed before an earlier part of the step")
            graph.call_function(torch._C._set_grad_enabled, (True,))
            returned.insert(0, graph.call_method("clone", (copies[loss],)))
        graph.call_function(torch._C._set_grad_enabled, (self._had_gradients,))
        graph.output(tuple(returned))
        self._models.hide_in(graph)
        section = GraphModule(self._graph, graph)
        section.meta = {k: v for k, v in self._graph.meta.items() if k != "dynamo_compile_id"}
        is_differentiated = loss is not None or takes_gradients(section)
        examples = [self._example_input(node, is_differentiated) for node in inputs]
        self._add_traced(section, examples, inputs, outputs, loss)

    def _add_traced(
        self, graph: GraphModule, examples: list[Any], inputs: list[Node], outputs: Any, loss: Any
    ) -> None:
        trace, is_from_cache = self._compiler.trace(graph, examples)
        self.result.is_from_cache &= is_from_cache
        if trace is None or trace.layout.writes_in_backward or trace.layout.hidden:
            raise Untraceable("a part of it has sparse gradients, or intricate aliasing")
        layout = trace.layout
        taken, given = ([self._places[node] for node in nodes] for nodes in (inputs, outputs))
        prefix = self.result.functions.include(trace.text, trace.objects)
        section = Section(f"{prefix}main", taken, given, tuple(sorted(set(layout.written))))
        if loss is not None:
            wanted = (k for k, x in enumerate(examples) if getattr(x, "requires_grad", False))
            section.loss = self._type_of(example(loss))
            section.reached = tuple(k for k in wanted if k not in layout.unreached)
            if layout.differentiable != (0,) or any(
                inputs[k] not in self._given for k in section.reached
            ):
                raise Untraceable("its loss has a history from before an earlier part of the step")
        elif layout.differentiable:
            raise Untraceable("a part of it builds a graph that it does not differentiate")
        self.result.sequence.append(section)

    def _copy_in_modes(self, nodes: list[Node], graph: Graph, copies: Any, copy: Any) -> None:
        """A section enters the autocast blocks and the gradient mode that it starts in."""
        graph.call_function(torch._C._set_grad_enabled, (self._has_gradients,))
        for node in (*self._autocasts, *nodes):
            copies[node] = graph.node_copy(node, copy)
        for node in nodes:
            if node.target is torch._C._set_grad_enabled:
                self._has_gradients = bool(node.args[0])
            elif node.target is autocast_mode._enter_autocast:
                self._autocasts.append(node)
            elif node.target is autocast_mode._exit_autocast:
                self._autocasts.remove(node.all_input_nodes[0])
        for node in reversed(self._autocasts):
            graph.call_function(autocast_mode._exit_autocast, (copies[node],))

    def _is_computed_again(self, node: Node) -> bool:
        """A float is made from an `item`, which each section that needs it takes for itself."""
        if not isinstance(example(node), (torch.SymFloat, float)) or node in self._given:
            return False
        return node.target == "item" or all(map(self._is_computed_again, node.all_input_nodes))

    def _is_needed_later(self, node: Node, inside: set[Node], backward: Any) -> bool:
        return node in self._results or any(
            self._is_needed_later(user, inside, backward)
            if self._is_computed_again(user) and user not in self._numbers
            else not (
                user in inside or user in self._numbers or user is backward or user.op == "output"
            )
            for user in node.users
        )

    def _note(self, node: Node) -> bool:
        """Notes the type of a value that passes between sections, and whether its memory is new."""
        value, place = example(node), self._places[node]
        if isinstance(value, (torch.SymInt, int)) and not has_free_unbacked_symbols(value):
            self.result.types[place] = Size(self._body.integer(value))
            return False
        if spec_of(value) is None or not has_tensor_type(value) or spec_of(value).subclass:  # type: ignore[union-attr]
            raise Untraceable(f"a {type(value).__name__} passes from one part of it to another")
        if has_free_unbacked_symbols(value):
            raise Untraceable("a size that depends on data passes from one part of it to another")
        self.result.types[place] = self._type_of(value)
        others = self._memory.setdefault(storage_of(value), [])
        if node.op != "placeholder":
            for other in others:
                if _have_same_layout(example(other), value):
                    self.result.same_memory[place] = self._places[other]
                    return False
            if others:
                self.result.sharing.append([self._places[x] for x in (*others, node)])
        others.append(node)
        return True

    def _type_of(self, value: Any) -> Type:
        def spell(size: Any) -> Any:
            text = self._body.integer(size)
            return int(text) if text.isdecimal() else text

        sizes = tuple(spell(one_if_known(size)) for size in value.shape)
        return Type(sizes, tuple(map(spell, value.stride())), value.dtype, value.device)

    def _example_input(self, node: Node, is_differentiated: bool) -> Any:
        value = example(node)
        if not isinstance(value, torch.Tensor):
            return self._given.get(node, value)
        wants_gradient = is_differentiated and value.requires_grad
        if node in self._given and wants_gradient == value.requires_grad:
            return self._given[node]
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            return TensorSpec.of(value).empty().requires_grad_(wants_gradient)

    def _refuse_new_histories(self, nodes: list[Node], outputs: list[Node], loss: Any) -> None:
        """The caller could differentiate a result whose history no backward has used up."""
        spent = set(history_of(loss)) if loss is not None else set()
        for output in outputs:
            if output in self._results and _requires_grad(output):
                history = set(history_of(output)) & {*nodes, *self._given}
                if history & self._given.keys() and not (history & spent) - self._given.keys():
                    raise Untraceable("it returns a tensor that has yet to be differentiated")


_MODES = (torch._C._set_grad_enabled, autocast_mode._enter_autocast, autocast_mode._exit_autocast)


def _first_call(graph: Graph) -> Node:
    return next((node for node in graph.nodes if node.op != "placeholder"), graph._root)


def _is_number(node: Node) -> bool:
    return isinstance(example(node), _NUMBERS)


def _requires_grad(node: Node) -> bool:
    return any(getattr(x, "requires_grad", False) for x in tree_leaves(example(node)))


def history_of(node: Node) -> Iterator[Node]:
    """The nodes that a gradient of `node` may flow through."""
    pending, seen = [node], {node}
    while pending:
        yield (node := pending.pop())
        new = [x for x in node.all_input_nodes if x not in seen and _requires_grad(x)]
        seen.update(new)
        pending += new


def _have_same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    layouts = ((*x.shape, *x.stride(), x.storage_offset()) for x in (first, second))
    return first.dtype == second.dtype and same_sizes(*layouts)
