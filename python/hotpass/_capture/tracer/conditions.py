"""Turns a branch on a tensor's value into a guard, if the value is cheap to get from the inputs.

    pads = ids == 0                      guard:  (L['ids'] == 0).any() is True
    for layer in self.layers:            graph:  all the layers, each with `pads`
        x = layer(x, pads if pads.any() else None)

Each outcome gets a graph of its own. A graph break would instead leave the whole loop to Python.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._guards import CompileContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from hotpass._capture.failure_logs import UNREPEATABLE
from hotpass._capture.tracer.guards import guard_that, rule_out_reuse
from hotpass._compat.nodes import example, version
from hotpass._runtime.overlaps import storage_of

_MOST_NODES = 32  # for one condition
_MOST_CONDITIONS = 4  # in one graph; each may double the number of graphs
_MOST_COMPILES = 16  # of one frame, after which its outcomes are taken not to settle

# Operators that only read, draw no random numbers, and cost one pass over their input at most.
_CHEAP = frozenset(
    """
    abs add all allclose amax amin and and_ any arange argmax argmin bitwise_and bitwise_not
    bitwise_or bitwise_xor bool chunk clamp clone contiguous count_nonzero cpu cumprod cumsum detach
    diff div double eq equal expand expand_as flatten flip float floordiv full full_like ge getitem
    gt half int invert is_nonzero isclose isfinite isin isinf isnan item le logical_and logical_not
    logical_or logical_xor long lt masked_fill max mean min mod mul narrow ne neg new_full new_ones
    new_zeros nonzero not_ numel ones ones_like or or_ permute prod reshape roll rsub select size
    split squeeze sub sum sym_float sym_int sym_not t tensor to transpose tril triu truediv type
    type_as unbind unsqueeze view view_as where xor zeros zeros_like
    """.split()  # noqa: SIM905
)
# They may write into a tensor that the condition itself has made.
_CHEAP_WRITES = frozenset(("fill_", "masked_fill_", "tril_", "triu_"))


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


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Torch's functions branch on their flags, such as `is_causal`, out of Dynamo's sight."""
    if function.value is torch.equal and (same := _equal(tx, *args, **kwargs)) is not None:
        return same

    def decided(value: Any) -> Any:
        is_flag = _is_from_data(value) and isinstance(getattr(value, "sym_num", 0), torch.SymBool)
        outcome = _decide(tx, value) if is_flag else None
        return value if outcome is None else ConstantVariable.create(outcome)

    if getattr(function.value, "__module__", None) == "torch.nn.functional":
        args, kwargs = list(map(decided, args)), {k: decided(v) for k, v in kwargs.items()}
    return original(function, tx, args, kwargs)


def call_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    same = _equal(tx, tensor, *args, **kwargs) if name == "equal" else None
    return original(tensor, tx, name, args, kwargs) if same is None else same


def _equal(tx: Any, input: Any, other: Any) -> Any:
    """Dynamo cannot trace `torch.equal`, which gives a Python bool."""
    if not all(type(x.realize()) is TensorVariable for x in (input, other)):
        return None
    node = tx.output.graph.call_function(
        torch.equal, (input.as_proxy().node, other.as_proxy().node)
    )
    try:
        outcome = _decide_node(tx, node)
    finally:
        tx.output.graph.erase_node(node)
    return None if outcome is None else ConstantVariable.create(outcome)


def _is_from_data(value: Any) -> bool:
    if not value.is_realized():
        return value.peek_type() is torch.Tensor
    if type(value := value.realize()) is SymNodeVariable:
        return has_free_unbacked_symbols(value.sym_num)
    return type(value) is TensorVariable


def _decide(tx: Any, value: Any) -> bool | None:
    return _decide_node(tx, value.as_proxy().node)


def _decide_node(tx: Any, node: Node) -> bool | None:
    output = tx.output
    if not output.is_root_tracer() or _is_assertion(tx):  # which is checked without waiting
        return None
    nodes = _computation(node)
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
        return str(node.target).removeprefix("__").removesuffix("__") in _CHEAP | _CHEAP_WRITES
    if node.target is torch.ops.aten.sym_size.int:
        return True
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
    """Whether the graph so far writes into their memory, by any alias, other than through them."""
    tensors = [n for n in nodes if isinstance(example(n), torch.Tensor)]
    inputs = {storage_of(example(n)) for n in tensors if _is_input(n)}
    has_floats = any(example(n).is_floating_point() for n in tensors if _is_input(n))
    if has_floats and any(UNREPEATABLE in n.meta for n in nodes[0].graph.nodes):
        return True  # by an optimizer, whose writes Dynamo does not see
    own_writes = collections.Counter(
        storage_of(example(n)) for n in tensors if n.target in _CHEAP_WRITES
    )
    read = {storage_of(example(n)) for n in tensors}
    return not inputs.isdisjoint(own_writes) or any(
        version(n) != own_writes[storage_of(x)]
        for n in nodes[0].graph.nodes
        if isinstance(x := example(n), torch.Tensor)
        and x.layout == torch.strided
        and storage_of(x) in read
    )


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
