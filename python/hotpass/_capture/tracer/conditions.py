"""Turns a branch on a tensor's value into a guard, if the value is cheap to get from the inputs.

    pads = ids == 0                      guard:  (L['ids'] == 0).any() is True
    for layer in self.layers:            graph:  all the layers, each with `pads`
        x = layer(x, pads if pads.any() else None)

Each outcome gets a graph of its own. A graph break would instead leave the whole loop to Python.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._guards import CompileContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._capture.tracer.guards import guard_that, rule_out_reuse
from hotpass._compat.nodes import example, version
from hotpass._runtime.overlaps import storage_of

_MOST_NODES = 32  # for one condition
_MOST_CONDITIONS = 4  # in one graph; each may double the number of graphs
_MOST_COMPILES = 16  # of one frame, after which its outcomes are taken not to settle

# Operators that only read, draw no random numbers, and cost one pass over their input at most.
_CHEAP = frozenset(
    """
    abs add all amax amin and and_ any arange bitwise_and bitwise_not bitwise_or bool clone
    contiguous count_nonzero cumsum detach diff eq equal expand flatten float floordiv ge getitem gt
    int invert is_nonzero isfinite isin isinf isnan item le logical_and logical_not logical_or long
    lt max min mod mul ne neg not_ numel ones ones_like or or_ permute prod reshape size squeeze
    sub sum sym_not t tensor to transpose unsqueeze view where xor zeros zeros_like
    """.split()  # noqa: SIM905
)


def test_truth(original: Callable[..., Any], tx: Any, instruction: Any) -> Any:
    """Runs an instruction that tests the truth of the top of the stack."""
    value, depth = tx.stack[-1], len(tx.stack)
    outcome = _decide(tx, value.realize()) if _is_from_data(value) else None
    if outcome is None:
        return original(tx, instruction)
    tx.stack[-1] = ConstantVariable.create(outcome)
    original(tx, instruction)
    if len(tx.stack) == depth and instruction.opname != "UNARY_NOT":  # `a or b` has kept `a`
        tx.stack[-1] = value
    return None


def _is_from_data(value: Any) -> bool:
    if not value.is_realized():
        return value.peek_type() is torch.Tensor
    if type(value := value.realize()) is SymNodeVariable:
        return has_free_unbacked_symbols(value.sym_num)
    return type(value) is TensorVariable


def _decide(tx: Any, value: Any) -> bool | None:
    output = tx.output
    if not output.is_root_tracer() or _is_assertion(tx):  # which is checked without waiting
        return None
    nodes = _computation(value.as_proxy().node)
    if nodes is None or not (_is_in_loop(tx) or _is_about_masks(tx, nodes)):
        return None
    if _may_have_been_written(nodes):
        return None
    condition = _Condition.of(nodes, f"{tx.f_code.co_filename}:{tx.lineno}")
    known: dict[object, bool] = vars(output).setdefault("hotpass_outcomes", {})
    if condition.key not in known:
        compile_id: Any = CompileContext.current_compile_id()
        varying = sum(bool(sources) for _, sources in known)  # type: ignore[has-type,misc]
        if varying >= _MOST_CONDITIONS or compile_id.frame_compile_id >= _MOST_COMPILES:
            return None
        try:
            known[condition.key] = condition.guard([_real(n) for n in nodes if _is_input(n)])
        except Exception:  # for eager to raise
            return None
    if condition.sources:
        rule_out_reuse(output)
    return known[condition.key]


def _is_assertion(tx: Any) -> bool:
    return "AssertionError" in str(tx.next_instruction.argval) or (
        tx.next_instruction.opname == "LOAD_ASSERTION_ERROR"
    )


def _is_in_loop(tx: Any) -> bool:
    return tx is not None and (tx.maybe_has_backedge() or _is_in_loop(tx.parent))


def _is_about_masks(tx: Any, nodes: list[Node]) -> bool:
    """Outside a loop a break is cheap. Tests of masks and ids rarely change, so they go ahead."""
    tensors = [x for x in map(example, filter(_is_input, nodes)) if isinstance(x, torch.Tensor)]
    return not any(x.is_floating_point() or x.is_complex() for x in tensors)


def _is_input(node: Node) -> bool:
    return node.op == "placeholder"


def _computation(result: Node) -> list[Node] | None:
    """The nodes that `result` comes from, in order, if they are few and cheap."""
    found, pending = {result}, [result]
    while pending:
        node = pending.pop()
        if len(found) > _MOST_NODES or not _can_run_first(node):
            return None
        pending += [x for x in node.all_input_nodes if x not in found]
        found.update(node.all_input_nodes)
    return sorted(found)


def _can_run_first(node: Node) -> bool:
    if _is_input(node):
        argument = node.meta.get("grapharg")
        if argument is None or argument.source is None or argument.pass_arg_as_tensor:
            return False
        return type(_real(node)) in (torch.Tensor, int)
    if node.op == "call_method":
        return str(node.target).removeprefix("__").removesuffix("__") in _CHEAP
    home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return (
        node.op == "call_function"
        and home in ("torch", "_operator")
        and getattr(node.target, "__name__", None) in _CHEAP
        and not isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
        and "out" not in node.kwargs
    )


def _real(node: Node) -> Any:
    value = node.meta["grapharg"].example
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _may_have_been_written(nodes: list[Node]) -> bool:
    """Whether the graph so far writes into the memory of any of `nodes`, by any alias."""
    tensors = [n for n in nodes[0].graph.nodes if isinstance(example(n), torch.Tensor)]
    read = {storage_of(example(n)) for n in nodes if isinstance(example(n), torch.Tensor)}
    written = (n for n in tensors if version(n) != 0 and example(n).layout == torch.strided)
    return any(storage_of(example(n)) in read for n in written)


@dataclass(frozen=True)
class _Condition:
    compute: GraphModule
    sources: tuple[str, ...]  # of its inputs, as guards spell them
    where: str

    @staticmethod
    def of(nodes: list[Node], where: str) -> "_Condition":
        graph, copies, names = Graph(), dict[Node, Node](), (f"v{i}" for i in itertools.count())
        for node in sorted(nodes, key=lambda node: not _is_input(node)):
            name = next(names)
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = name if _is_input(node) else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs, name)
        graph.output(copies[nodes[-1]])
        sources = tuple(n.meta["grapharg"].source.name for n in nodes if _is_input(n))
        return _Condition(GraphModule(torch.nn.Module(), graph), sources, where)

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        return self.compute.code, self.sources

    def guard(self, inputs: list[Any]) -> bool:
        """Gives the outcome for `inputs`, and has the graph run only where it is the same."""
        compute = self.compute.forward
        outcome = bool(compute(*inputs))

        def is_same(*values: Any) -> bool:
            try:
                return bool(compute(*values)) is outcome
            except Exception:  # tracing again will leave it to eager
                return False

        if self.sources:
            guard_that(is_same, self.sources, f"the condition at {self.where} is {outcome}")
        return outcome
