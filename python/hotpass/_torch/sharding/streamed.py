"""Runs a compiled graph whose weights are gathered as it comes to need them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTInput, PlainAOTInput
from torch.utils import _python_dispatch as dispatch

from hotpass import _core
from hotpass._executable import Executable
from hotpass._torch.budget import GraphBudget
from hotpass._torch.core import Compiled, Traced
from hotpass._torch.sharding.running import running
from hotpass._torch.tickets import Ticket

if TYPE_CHECKING:
    from hotpass._torch.sharding.planning import Passes
    from hotpass._torch.sharding.session import Session
    from hotpass._torch.sharding.weights import Weight


class Streams:
    """The sharded weights of a graph that is being compiled. It stands in for `Relays`."""

    def __init__(self, positions: list[int], sizes: Mapping[str, int]) -> None:
        self._positions, self._sizes, self._tokens = positions, sizes, 0

    @staticmethod
    def of(inputs: Sequence[Any], budget: GraphBudget | None) -> Streams | None:
        session = running.session
        positions = [i for i, x in enumerate(inputs) if session and session.weight_behind(x)]
        return Streams(positions, budget.sizes if budget else {}) if positions else None

    def follow(self, traced: Traced) -> None:
        """Finds the weights among the inputs that AOTAutograd has made of the graph's."""
        inputs = traced.graph.find_nodes(op="placeholder")
        wanted = set(map(PlainAOTInput, self._positions))
        self._positions = [i for i, node in enumerate(inputs) if node.meta.get("desc") in wanted]
        self._tokens = sum(
            isinstance(node.meta.get("desc"), ForwardTokenAOTInput) for node in inputs
        )

    def fit(self, executable: Executable) -> None:
        executable.recompute_from_weights(self._positions)

    def adapt(self, executable: Executable) -> Compiled:
        return _Streamed(executable, self._sizes, self._tokens)

    def around(self, function: Callable[..., Any], only_reads_inputs: bool) -> Callable[..., Any]:
        return function


@dataclass(frozen=True)
class _Call:
    session: Session
    trained: list[Weight | None]  # for each result of backward, the weight whose gradient it is
    is_model: bool  # whether the graph is the model's whole step


class _Streamed:
    """Gives the weights' gradients straight to the conductor. Autograd sees None for them."""

    def __init__(self, executable: Executable, sizes: Mapping[str, int], tokens: int) -> None:
        """`sizes` are the largest that it will get. Its first `tokens` inputs order effects."""
        self._executable, self._sizes, self._tokens = executable, sizes, tokens
        self.saved_tensors = executable.saved_tensors
        self.saved_sizes = executable.saved_sizes + executable.trains

    def forward(self, args: list[Any]) -> list[Any]:
        session, ticket = running.session, Ticket()
        weights = [session.weight_behind(x) for x in args] if session else []
        if session is None or not any(weights):
            results = self._executable.forward(args)
        else:
            trained = [
                w if w and x is w.whole and x.requires_grad else None
                for w, x in zip(weights, args, strict=True)
            ]
            is_model = session.conductor.planner.shows_model({w for w in weights if w})
            call = ticket.holds = _Call(session, trained[self._tokens :], is_model)
            with _unwatched():
                if session.conductor.schedule is None:
                    offer = (
                        (lambda units: self._describe(call, weights, units)) if is_model else None
                    )
                    session.conductor.plan(offer)
                results = _run(call, self._executable.prepare(), args, weights, [])
        return [*results, ticket] if self._executable.trains else results

    def backward(self, args: list[Any]) -> list[Any]:
        call: _Call | None = args.pop(self.saved_sizes - 1).holds
        runner = self._executable.choose_backward(args)
        if call is None:
            return runner.run(args)
        session = call.session
        session.expect_backward()
        weights = list(map(session.weight_behind, args)) if session.conductor.stage == 3 else []
        # `autograd.grad` and `backward(inputs=...)` add to no gradient that they do not name.
        trained = call.trained if torch.autograd._is_checkpoint_valid() else []
        return _run(call, runner, args, weights, trained)

    def _describe(
        self, call: _Call, weights: list[Weight | None], units: dict[Weight, int]
    ) -> Passes:
        executable, device = self._executable, call.session.conductor.ranks.device
        return _core.describe_step(
            executable.prepare(),
            executable.likely_backward(),
            executable.saved_tensors,
            executable.saved_sizes,
            [-1 if weight is None else units[weight] for weight in weights],
            [-1 if weight is None else units[weight] for weight in call.trained],
            -1 if device.index is None else device.index,
            self._sizes,
        )


def _run(
    call: _Call,
    runner: _core.Runner,
    args: list[Any],
    weights: list[Weight | None],
    trained: list[Weight | None],
) -> list[Any]:
    """Runs a program from stop to stop. `weights` go with its inputs, `trained` with results."""
    conductor = call.session.conductor
    inputs, results = ([-1 if w is None else w.bucket for w in ws] for ws in (weights, trained))
    gradients: dict[int, dict[int, Weight]] = {}
    for position, weight in enumerate(trained):
        if weight is not None:
            gradients.setdefault(weight.bucket, {})[position] = weight

    run = runner.start(args, late=[i for i, bucket in enumerate(inputs) if bucket >= 0])
    held: set[int] = set()
    try:
        for action, done, ready, needed in runner.stops(inputs, results):
            run.advance(action)
            if done:
                held.difference_update(done)
                conductor.let_go(done, for_good=call.is_model)
            for bucket in ready:
                owners = gradients[bucket]
                conductor.deliver(zip(owners.values(), run.take(list(owners)), strict=True))
            if needed:
                conductor.hold(needed)
                held.update(needed)
        return run.finish()
    finally:
        conductor.let_go(held)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Spares the operators that a program calls from the mode that watches eager code."""
    mode: Any = dispatch._get_current_dispatch_mode()
    with (
        dispatch._pop_mode_temporarily()
        if hasattr(mode, "watches_weights")
        else contextlib.nullcontext()
    ):
        yield
