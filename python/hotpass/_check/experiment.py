"""Runs a graph compiled and in eager, on copies of its inputs and with random tangents."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from hotpass._check.reference import Reference, copies
from hotpass._check.variants import ancestors, up_to, without_dropout
from hotpass._lowering.core import Traced
from hotpass._lowering.importer import is_tangent
from hotpass._lowering.importer.calls import attribute
from hotpass._lowering.importer.operators import describe
from hotpass._runtime.executable import Executable
from hotpass._support.errors import CheckError
from hotpass._support.lines import line_of_node

_CALLS = 3
Compile = Callable[[Traced], Executable]


class Checked:
    """A compiled graph whose first calls are checked."""

    def __init__(self, compile: Compile, traced: Traced) -> None:
        self.executable = compile(traced)
        self.saved_tensors = self.executable.saved_tensors
        self.saved_sizes = self.executable.saved_sizes
        self._experiment = _Experiment(compile, traced, self.executable)
        # A side effect must happen only once.
        self._calls_left = 0 if any(map(_has_effect, traced.graph.nodes)) else _CALLS

    def forward(self, args: list[Any]) -> list[Any]:
        if self._calls_left > 0:
            self._calls_left -= 1
            gpus = {x.device for x in args if isinstance(x, torch.Tensor) and x.is_cuda}
            with torch.random.fork_rng(gpus), torch.no_grad():
                self._experiment.run(args)
        return self.executable.forward(args)

    def backward(self, args: list[Any]) -> list[Any]:
        return self.executable.backward(args)


class _Experiment:
    def __init__(self, compile: Compile, traced: Traced, compiled: Executable) -> None:
        self._compile, self._in_use = compile, compiled
        # Compiled code has a random stream of its own, so dropout is checked at a rate of zero.
        self._traced = Traced(without_dropout(traced.graph), traced.returns)
        has_random = any(map(_is_random, traced.graph.nodes))
        self._compiled = compile(self._traced) if has_random else compiled
        self._random: set[Node] = set()
        for node in self._traced.graph.nodes:
            if _is_random(node) or not self._random.isdisjoint(node.all_input_nodes):
                self._random.add(node)

    def run(self, primals: Sequence[Any]) -> None:
        results, tangents = self._run_compiled(primals)
        inputs = [*primals, *tangents]
        pairs = zip(self._traced.outputs, results, strict=True)
        compared = {n: got for n, got in pairs if isinstance(n, Node) and n not in self._random}
        reference = Reference(self._traced.graph, inputs, compared)
        for node, got in compared.items():
            if difference := reference.difference(node, got):
                culprit: Any = self._first_wrong(node, inputs)
                culprit = culprit.args[0] if culprit.target is operator.getitem else culprit
                raise CheckError(
                    f"A compiled result disagrees with eager: {difference}. The first operator "
                    f"that disagrees is {culprit.target}, at {line_of_node(culprit)}"
                    f"{self._where(culprit)}."
                )

    def _where(self, node: Node) -> str:
        """Names the kernels that compute `node`. A view, for one, has none."""
        origin = (str(node.target), str(line_of_node(node) or ""))
        actions = self._in_use.describe()["actions"]
        names = dict.fromkeys(action["name"] for action in actions if origin in action["origins"])
        return f", in the kernel {' and '.join(names)}" if names else ""

    def _run_compiled(self, primals: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The graph's outputs and gradients, and the tangents that were drawn for it."""
        results, returns = self._compiled.forward(copies(primals)), self._traced.returns
        if returns is None:
            return results, []
        roles = self._traced.graph.output_node().meta["desc"]
        tangents = [
            _random_tangent(results[roles.index(node.meta["desc"].output)], node.meta["val"])
            for node in filter(is_tangent, self._traced.graph.nodes)
        ]
        sizes_start = returns + self._compiled.saved_tensors
        saved = [*results[sizes_start:], *results[returns:sizes_start]]
        return results[:returns] + self._compiled.backward(saved + copies(tangents)), tangents

    def _first_wrong(self, wrong: Node, inputs: list[Any]) -> Node:
        """Bisects the values that `wrong` depends on, compiling each as an output of its own."""
        suspects = [n for n in ancestors(wrong) if isinstance(n.meta.get("val"), torch.Tensor)]
        while suspects:
            probe = suspects[len(suspects) // 2]
            compiled = self._compile(Traced(up_to(probe), None))
            (got,) = compiled.forward(copies(inputs))
            earlier = set(ancestors(probe))
            if Reference(probe.graph, inputs, [probe]).difference(probe, got):
                wrong, suspects = probe, [n for n in suspects if n in earlier]
            else:
                suspects = [n for n in suspects if n not in earlier and n is not probe]
        return wrong


def _random_tangent(output: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """A random tangent for `output`, with its axes in the same order in memory as the example's."""
    strides = [s if isinstance(s, int) else s.node.hint or 0 for s in example.stride()]
    order = sorted(range(output.ndim), key=lambda axis: -strides[axis])
    tangent = torch.empty_permuted(output.shape, order, dtype=output.dtype, device=output.device)
    return tangent.normal_()


def _is_random(node: Node) -> bool:
    """Whether the result of `node` is random."""
    if node.op == "get_attr" and isinstance(body := attribute(node), GraphModule):
        return any(map(_is_random, body.graph.nodes))
    if not isinstance(node.target, OpOverload):
        return False
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    op = describe(node.target)
    return op.dropout_rate is None or op.bind(node.args, node.kwargs)[op.dropout_rate] != 0


def _has_effect(node: Node) -> bool:
    if isinstance(node.target, OpOverload) and node.target.namespace != "aten":
        return "effect" in describe(node.target).marks
    return node.target is torch.ops.higher_order.with_effects
