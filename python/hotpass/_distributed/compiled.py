"""Runs a compiled graph that pauses for the all-gathers and reduce-scatters of its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTInput, PlainAOTInput

from hotpass import _core
from hotpass._distributed.planning import Candidate
from hotpass._distributed.sharding import PeersRunEagerly, Sharding, active, write_error
from hotpass._distributed.watchers import unwatched
from hotpass._distributed.weights import Weight
from hotpass._lowering.core import Traced, shape_env
from hotpass._lowering.importer.function import is_tangent
from hotpass._ops.expected_sizes import expected_sizes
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
        self._names = [weight.name if weight else None for weight in self._weights]

    @staticmethod
    def of(inputs: Sequence[Any], budget: GraphBudget | None) -> ShardedInputs | None:
        sharding = active.sharding
        if sharding is None or not any(map(sharding.weight_behind, inputs)):
            return None
        return ShardedInputs(sharding, inputs, budget)

    def follow(self, traced: Traced) -> None:
        """Finds the weights among the inputs that AOTAutograd has made of the graph's."""
        primals = [n for n in traced.graph.find_nodes(op="placeholder") if not is_tangent(n)]
        origins = [node.meta.get("desc") for node in primals]
        self._weights, self._trained = (
            [
                weights[origin.idx] if isinstance(origin, PlainAOTInput) else None
                for origin in origins
            ]
            for weights in (self._weights, self._trained)
        )
        self._tokens = sum(isinstance(origin, ForwardTokenAOTInput) for origin in origins)
        self._names = [weight.name if weight else None for weight in self._weights]
        copies = traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written = {copy.args[0] for copy in copies}
        self.refuse_writes([position for position, node in enumerate(primals) if node in written])

    def refuse_writes(self, written: Sequence[int]) -> None:
        for name in filter(None, (self._names[position] for position in written)):
            raise write_error(name)

    def fit(self, executable: Executable) -> None:
        planner, weights = self._planner, self._weights
        executable.recompute_from_weights([i for i, weight in enumerate(weights) if weight])
        if self._budget is not None and planner.shows_model(weights):
            self._budget.sizes |= expected_sizes(shape_env(), self._budget.sizes)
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
        self._watched: set[_core.Runner] = set()  # programs whose collectives have been seen

    def forward(self, args: list[Any]) -> list[Any]:
        sharding, context = active.sharding, SavedContext()
        weights, trained = _weights_in(sharding, args) if sharding else ([], [])
        if sharding is None or not any(weights):
            results = self._executable.forward(args)
        else:
            if sharding.agree_on_eager(is_eager=False):
                raise PeersRunEagerly
            is_model = sharding.executor.planner.shows_model(weights)
            call = context.value = _Call(sharding, trained[self._tokens :], is_model)
            if sharding.executor.schedule is None:
                sharding.executor.plan(self._candidate(call, weights) if is_model else None)
            results = self._run(call, self._executable.prepare(), args, weights, [])
        return [*results, context] if self._executable.trains else results

    def backward(self, args: list[Any]) -> list[Any]:
        call: _Call | None = args.pop(self.saved_sizes - 1).value
        runner = self._executable.choose_backward(args)
        if call is None:
            return runner.run(args)
        sharding, trained = call.sharding, call.trained
        sharding.expect_backward()
        is_freed = sharding.options.zero_stage == 3
        weights = list(map(sharding.weight_behind, args)) if is_freed else []
        # `autograd.grad` and `backward(inputs=...)` add to no gradient that they do not name.
        if not torch.autograd._is_checkpoint_valid():
            trained = [weight if weight in sharding.wanted else None for weight in trained]
        # A hook that forward has put on a weight needs the gradient to pass through autograd.
        trained = [None if w is None or w.unsharded._backward_hooks else w for w in trained]
        return self._run(call, runner, args, weights, trained)

    def _candidate(self, call: _Call, weights: list[Weight | None]) -> Candidate:
        executable, budget, planner = self._executable, self._budget, call.sharding.executor.planner
        usage = planner.usage(weights, call.trained, budget.sizes if budget else {})
        return planner.candidate(executable, usage, budget is None or budget.takes_largest)

    def _run(
        self,
        call: _Call,
        runner: _core.Runner,
        args: list[Any],
        weights: list[Weight | None],
        trained: list[Weight | None],
    ) -> list[Any]:
        """`weights` go with the program's inputs, and `trained` with its results."""
        sharding, executor = call.sharding, call.sharding.executor
        inputs, results = ([-1 if w is None else w.bucket for w in ws] for ws in (weights, trained))
        stops = runner.stops(inputs, results)
        with executor.running_program(lambda: _hashable(stops)), contextlib.ExitStack() as stack:
            if runner in self._watched and not executor.in_lockstep:
                stack.enter_context(unwatched())
            self._watched.add(runner)
            stack.callback(setattr, sharding, "is_in_program", sharding.is_in_program)
            sharding.is_in_program = True
            run = runner.start(args, late=[i for i, bucket in enumerate(inputs) if bucket >= 0])
            return _run_through(call, run, stops, trained)


def _weights_in(
    sharding: Sharding, inputs: Sequence[Any]
) -> tuple[list[Weight | None], list[Weight | None]]:
    """The weight behind each input, and the weight that gets each input's gradient."""
    weights = list(map(sharding.weight_behind, inputs))
    pairs = zip(weights, inputs, strict=True)
    return weights, [w if w and x is w.unsharded and x.requires_grad else None for w, x in pairs]


def _hashable(stops: list[_core.Stop]) -> object:
    return tuple((action, *map(tuple, groups)) for action, *groups in stops)  # type: ignore[arg-type]


def _run_through(
    call: _Call, run: _core.Run, stops: list[_core.Stop], trained: list[Weight | None]
) -> list[Any]:
    executor = call.sharding.executor
    gradients: dict[int, dict[int, Weight]] = {}
    for position, weight in enumerate(trained):
        if weight is not None:
            gradients.setdefault(weight.bucket, {})[position] = weight

    held: set[int] = set()
    try:
        for action, done, ready, needed in stops:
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
