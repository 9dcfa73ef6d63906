"""Gradients from running a graph again in eager: for a second derivative, or as a last resort."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from hotpass._compat.modes import Modes
from hotpass._compat.nodes import is_backward
from hotpass._runtime.executable import Randomness
from hotpass._runtime.rng_replay import RngReplay, Unrepeatable

aten = torch.ops.aten


class Rerun:
    """What it takes to repeat the call of a graph that runs between `Rerun(...)` and `end`."""

    def __init__(
        self, inputs: Sequence[Any], written: Sequence[int], randomness: Randomness | None
    ) -> None:
        self._inputs = inputs
        self._written = written
        self._modes = Modes.current()._replace(gradients=True)
        self._rng = None if randomness is None else RngReplay(randomness)

    def end(self) -> None:
        self._versions = _versions(self._inputs)  # by now a GPU has work to do meanwhile
        if self._rng is not None:
            self._rng.end()

    def differentiate(
        self, function: Callable[..., Sequence[Any]], tangents: Sequence[Any]
    ) -> list[Any] | None:
        """The gradient of each input, or None if the call cannot be repeated.

        Where gradients are enabled, they have a graph that leads back to the inputs and tangents.
        """
        if not self._is_current():
            return None
        replaying = contextlib.nullcontext() if self._rng is None else self._rng.repeated()
        try:
            with self._modes.restored(), replaying:
                # Aliases keep the gradients apart when one input was computed from another.
                inputs = [x.view_as(x) if _requires_grad(x) else x for x in self._inputs]
                for i in self._written:
                    inputs[i] = inputs[i].clone()
                outputs = function(*inputs)
        except Unrepeatable:
            return None
        used = [(o, t) for o, t in zip(outputs, tangents, strict=True) if t is not None]
        if any(output.shape != tangent.shape for output, tangent in used):
            return None  # eager has made a view of another base than the traced one
        gradients = iter(
            torch.autograd.grad(
                [output for output, _ in used],
                list(filter(_requires_grad, inputs)),
                [tangent for _, tangent in used],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return [next(gradients) if _requires_grad(x) else None for x in inputs]

    def _is_current(self) -> bool:
        """Whether the inputs that the outputs depend on still hold what they did."""
        pairs = enumerate(zip(self._versions, _versions(self._inputs), strict=True))
        return all(then == now or i in self._written for i, (then, now) in pairs)


def refuse_second_derivative(gradients: list[Any]) -> list[Any]:
    """The same gradients, made to raise if they are differentiated."""
    return [None if g is None else _Refuse.apply(g.detach().requires_grad_()) for g in gradients]


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *unused: Any) -> None:
        raise RuntimeError(
            "Hotpass differentiates twice by running a graph again, and cannot repeat this one: "
            "it has dropout inside an attention kernel, ran under saved-tensor hooks, or has had "
            "an input overwritten. Run this pass under torch.compiler.set_stance('force_eager')."
        )


def rereads_writes(graph: Graph, outputs: Sequence[Any]) -> bool:
    """Whether an ATen graph gives other outputs when it is run again after its own writes."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    changed = {node.args[0] for node in writes}
    for node in graph.nodes:
        if is_backward(node):
            continue
        if not changed.isdisjoint(_sources(node)):
            changed.add(node)
    return any(isinstance(output, Node) and output in changed for output in outputs)


def _sources(node: Node) -> Sequence[Any]:
    """The nodes whose values decide this one's."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    if source and source.target is aten._native_batch_norm_legit_functional.default:
        training, is_running_statistic = source.args[5], node.args[1] in (3, 4)
        if training and not is_running_statistic:
            return source.args[:3]
    return node.all_input_nodes


def _versions(inputs: Sequence[Any]) -> list[int | None]:
    try:
        return [getattr(x, "_version", None) for x in inputs]
    except RuntimeError:  # a tensor from inference mode has none
        return [x._version if torch.is_tensor(x) and not x.is_inference() else None for x in inputs]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
