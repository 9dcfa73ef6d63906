"""Runs a compiled graph that pauses for the all-gathers and reduce-scatters of its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTInput, PlainAOTInput
from torch.utils import _python_dispatch as dispatch

from hotpass import _core
from hotpass._distributed.planning import Candidate
from hotpass._distributed.sharding import Sharding, active
from hotpass._distributed.weights import Weight
from hotpass._lowering.core import Traced
from hotpass._lowering.importer.function import is_tangent
from hotpass._runtime.budget import GraphBudget
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.executable import Executable
from hotpass._runtime.saved_objects import SavedContext


class ShardedInputs:
    """The sharded weights of a graph that is being compiled. It replaces the gradient buckets."""

    def __init__(
        self, sharding: Sharding, inputs: Sequence[Any], budget: GraphBudget | None
    ) -> None:
        self._planner, self._budget, self._tokens = sharding.executor.planner, budget, 0
        self._weights, self._trained = _weights_in(sharding, inputs)

    @staticmethod
    def of(inputs: Sequence[Any], budget: GraphBudget | None) -> ShardedInputs | None:
        sharding = active.sharding
        if sharding is None or not any(map(sharding.weight_behind, inputs)):
            return None
        return ShardedInputs(sharding, inputs, budget)

    def follow(self, traced: Traced) -> None:
        """Finds the weights among the inputs that AOTAutograd has made of the graph's."""
        inputs = traced.graph.find_nodes(op="placeholder")
        origins = [node.meta.get("desc") for node in inputs if not is_tangent(node)]
        self._weights, self._trained = (
            [
                weights[origin.idx] if isinstance(origin, PlainAOTInput) else None
                for origin in origins
            ]
            for weights in (self._weights, self._trained)
        )
        self._tokens = sum(isinstance(origin, ForwardTokenAOTInput) for origin in origins)

    def fit(self, executable: Executable) -> None:
        planner, weights = self._planner, self._weights
        executable.recompute_from_weights([i for i, weight in enumerate(weights) if weight])
        if self._budget is not None and planner.shows_model(weights):
            usage = planner.usage(weights, self._trained[self._tokens :], self._budget.sizes)
            planner.fit(executable, usage)

    def adapt(self, executable: Executable) -> Compiled:
        del self._planner, self._weights, self._trained  # a graph may outlive its model
        return _ShardedExecutable(executable, self._budget, self._tokens)

    def around(self, function: Callable[..., Any], only_reads_inputs: bool) -> Callable[..., Any]:
        return function


@dataclass(frozen=True)
class _Call:
    sharding: Sharding
    trained: list[Weight | None]  # for each result of backward, the weight whose gradient it is
    is_model: bool  # whether the graph is the model's whole step


class _ShardedExecutable:
    """Hands the weights' gradients to the schedule executor. Autograd sees None for them."""

    def __init__(self, executable: Executable, budget: GraphBudget | None, tokens: int) -> None:
        """Its first `tokens` inputs order effects."""
        self._executable, self._budget, self._tokens = executable, budget, tokens
        self.saved_tensors = executable.saved_tensors
        self.saved_sizes = executable.saved_sizes + executable.trains

    def forward(self, args: list[Any]) -> list[Any]:
        sharding, context = active.sharding, SavedContext()
        weights, trained = _weights_in(sharding, args) if sharding else ([], [])
        if sharding is None or not any(weights):
            results = self._executable.forward(args)
        else:
            is_model = sharding.executor.planner.shows_model(weights)
            call = context.value = _Call(sharding, trained[self._tokens :], is_model)
            with _unwatched():
                if sharding.executor.schedule is None:
                    sharding.executor.plan(self._candidate(call, weights) if is_model else None)
                results = _run(call, self._executable.prepare(), args, weights, [])
        return [*results, context] if self._executable.trains else results

    def backward(self, args: list[Any]) -> list[Any]:
        call: _Call | None = args.pop(self.saved_sizes - 1).value
        runner = self._executable.choose_backward(args)
        if call is None:
            return runner.run(args)
        sharding = call.sharding
        sharding.expect_backward()
        weights = (
            list(map(sharding.weight_behind, args)) if sharding.executor.zero_stage == 3 else []
        )
        # `autograd.grad` and `backward(inputs=...)` add to no gradient that they do not name.
        trained = call.trained if torch.autograd._is_checkpoint_valid() else []
        return _run(call, runner, args, weights, trained)

    def _candidate(self, call: _Call, weights: list[Weight | None]) -> Candidate:
        executable, budget, planner = self._executable, self._budget, call.sharding.executor.planner
        usage = planner.usage(weights, call.trained, budget.sizes if budget else {})
        return planner.candidate(executable, usage, budget is None or budget.takes_largest)


def _weights_in(
    sharding: Sharding, inputs: Sequence[Any]
) -> tuple[list[Weight | None], list[Weight | None]]:
    """The weight behind each input, and the weight that gets each input's gradient."""
    weights = list(map(sharding.weight_behind, inputs))
    pairs = zip(weights, inputs, strict=True)
    return weights, [w if w and x is w.unsharded and x.requires_grad else None for w, x in pairs]


def _run(
    call: _Call,
    runner: _core.Runner,
    args: list[Any],
    weights: list[Weight | None],
    trained: list[Weight | None],
) -> list[Any]:
    """Runs a program from stop to stop. `weights` go with its inputs, `trained` with results."""
    executor = call.sharding.executor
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
                executor.unhold(done, is_last_use=call.is_model)
            for bucket in ready:
                owners = gradients[bucket]
                executor.deliver(zip(owners.values(), run.take(list(owners)), strict=True))
            if needed:
                executor.hold(needed)
                held.update(needed)
        return run.finish()
    finally:
        executor.unhold(held)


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
