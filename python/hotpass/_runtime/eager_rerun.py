"""Gradients from running a graph again in eager: for a second derivative, or as a last resort."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from hotpass._compat.modes import Modes
from hotpass._compat.nodes import is_backward
from hotpass._runtime.executable import Randomness
from hotpass._runtime.rng_replay import RngReplay, Unrepeatable

aten = torch.ops.aten


CANNOT_REPEAT = (
    "cannot repeat this call: it has dropout inside a GPU's attention kernel, leaves its last "
    "random draw unused, ran under saved-tensor hooks, takes sharded weights or tensor subclasses, "
    "writes in its backward, or has had an input overwritten. Run this pass under "
    "torch.compiler.set_stance('force_eager')."
)


@dataclass(frozen=True)
class EagerPass:
    """A call of a graph that has run again in eager, with autograd's record of it."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]

    def gradients(
        self, targets: Sequence[Any], tangents: Sequence[Any], *, is_last: bool = True
    ) -> list[Any]:
        """Where gradients are enabled, these lead back to the call's inputs and the tangents."""
        used = [(o, t) for o, t in zip(self.outputs, tangents, strict=True) if t is not None]
        wanted = list(filter(_requires_grad, targets))
        if not (used and wanted):
            return [None] * len(targets)
        gradients = iter(
            torch.autograd.grad(
                [output for output, _ in used],
                wanted,
                [tangent for _, tangent in used],
                retain_graph=torch.is_grad_enabled() or not is_last,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return [next(gradients) if _requires_grad(x) else None for x in targets]

    def time_of(self, output: int) -> int:
        """The sequence number of the node that has made the output at this position."""
        return int(self.outputs[output].grad_fn._sequence_nr())

    @contextlib.contextmanager
    def hooked(self, hooks: Mapping[int, Callable[[Any], Any]]) -> Iterator[None]:
        """Puts hooks on the outputs at these positions for a while."""
        with contextlib.ExitStack() as stack:
            for position, hook in hooks.items():
                stack.enter_context(self.outputs[position].register_hook(hook))
            yield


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

    def repeat(
        self,
        function: Callable[..., Sequence[Any]],
        tangents: Sequence[Any],
        *,
        copies_weights: bool = False,
    ) -> "EagerPass | None":
        """Runs `function` as the call ran, for a backward with `tangents`. None if it cannot.

        With `copies_weights`, the pass stays right if they are updated while it is in use.
        """
        if not self._is_current():
            return None
        replaying = contextlib.nullcontext() if self._rng is None else self._rng.repeated()
        try:
            with self._modes.restored(), replaying:
                # Aliases keep the gradients apart when one input was computed from another.
                inputs = [x.view_as(x) if _requires_grad(x) else x for x in self._inputs]
                for i, x in enumerate(self._inputs):
                    if i in self._written or (copies_weights and _requires_grad(x) and x.is_leaf):
                        inputs[i] = inputs[i].clone()
                outputs = function(*inputs)
        except Unrepeatable:
            return None
        if any(
            t is not None and o.shape != t.shape for o, t in zip(outputs, tangents, strict=True)
        ):
            return None  # eager has made a view of another base than the traced one
        return EagerPass(inputs, outputs)

    def differentiate(
        self, function: Callable[..., Sequence[Any]], tangents: Sequence[Any]
    ) -> list[Any] | None:
        """The gradient of each input, or None if the call cannot be repeated."""
        eager = self.repeat(function, tangents)
        return None if eager is None else eager.gradients(eager.inputs, tangents)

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
            f"Hotpass differentiates twice by running a graph again, and {CANNOT_REPEAT}"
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
