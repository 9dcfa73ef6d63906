"""Makes the ranks agree on one request, from which the core plans the same schedule on each."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hotpass import _core
from hotpass._budget import format_bytes
from hotpass._distributed.mesh import Mesh
from hotpass._distributed.weights import Weight
from hotpass._runtime.executable import Executable
from hotpass._support.errors import BudgetError, BudgetWarning

_WORKSPACES = 128 << 20  # set aside on a GPU, for its libraries and the allocator's rounding

Passes = tuple[Any, Any]  # what a graph's forward and backward do, as the core describes it
_NO_PASSES: Passes = (([], []), ([], []))


@dataclass(frozen=True)
class Options:
    zero_stage: int
    budget: int | None
    offload: bool
    states: float  # that the optimizer keeps for each element of a shard


@dataclass(frozen=True)
class Candidate:
    """One rank's graph of the whole model, which the schedule could be planned for."""

    passes: Passes
    least: int  # the budget that it needs
    takes_largest: bool  # whether it can be called with `max_shapes`


class Planner:
    def __init__(
        self,
        weights: Sequence[Weight],
        layers: Sequence[object],
        mesh: Mesh,
        options: Options,
    ) -> None:
        """`layers` has each weight's layer, or None."""
        self._weights, self._mesh, self.options = weights, mesh, options
        units: dict[object, list[Weight]] = {}
        for weight, layer in zip(weights, layers, strict=True):
            key = weight if layer is None else (layer, _kind(weight))
            units.setdefault(key, []).append(weight)
        self.units = list(units.values())
        self._numbers = {weight: k for k, unit in enumerate(self.units) for weight in unit}
        self._is_layer = [not isinstance(key, Weight) for key in units]
        self.in_layers = {w for w, layer in zip(weights, layers, strict=True) if layer is not None}

    def shows_model(self, inputs: Sequence[Weight | None]) -> bool:
        """Whether a graph that uses these weights is the model's step, and not a piece of it."""
        used, counted = set(inputs), self.in_layers or self._weights
        return 2 * sum(w.size for w in counted if w in used) > sum(w.size for w in counted)

    def usage(
        self,
        inputs: Sequence[Weight | None],
        trained: Sequence[Weight | None],
        sizes: Mapping[str, int],
    ) -> _core.Usage:
        """`inputs` go with those of a graph's forward, and `trained` with backward's results."""

        def units(weights: Sequence[Weight | None]) -> list[int]:
            return [-1 if weight is None else self._numbers[weight] for weight in weights]

        index = self._mesh.device.index
        return _core.Usage(units(inputs), units(trained), -1 if index is None else index, sizes)

    def fit(self, executable: Executable, usage: _core.Usage) -> None:
        """Has a graph of the whole model recompute activations, if they would not fit."""
        if self.options.budget is not None:
            executable.fit_schedule(_core.Request(**self._sizes()), usage, self.options.budget)

    def candidate(
        self, executable: Executable, usage: _core.Usage, takes_largest: bool
    ) -> Candidate:
        passes = _core.describe_step(
            executable.prepare(),
            executable.likely_backward(),
            executable.saved_tensors,
            executable.saved_sizes,
            usage,
        )
        return Candidate(passes, _core.Request(**self._sizes()).least_peak(passes), takes_largest)

    def agree(self, candidate: Candidate | None, *, trains: bool) -> _core.Schedule:
        """Follows the graph that needs the most memory. Only training is held to the budget."""
        states = {True: "trained", False: "frozen"}
        self._mesh.expect_same(
            {f"the parameter {w.name}": states[w.shard.requires_grad] for w in self._weights}
        )
        everyones = self._mesh.everyone.all_gather_object((candidate, self._sizes()))
        candidates = [found for found, _ in everyones if found]
        request = _core.Request(**everyones[0][1])  # an uneven split leaves the first rank the most
        passes = max(candidates, key=lambda o: o.least).passes if candidates else _NO_PASSES

        budget = spent = self.options.budget if trains else None
        if budget is not None and not candidates:
            spent = 0  # nothing is known of the activations, which get all that is left
        elif budget is not None and not any(o.takes_largest for o in candidates):
            spent = min(budget, request.overlapped_peak(passes))  # the rest is for larger graphs
        schedule = request.plan(passes, spent)
        if budget is not None and schedule.peak_bytes > budget:
            raise self._refusal(budget, schedule.peak_bytes)
        if budget is not None and not candidates:
            warnings.warn(
                "No rank has compiled this model as one graph, so its activations cannot be held "
                "to memory_budget. Its weights take the least memory that they can.",
                BudgetWarning,
                stacklevel=2,
            )
        return schedule

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Warns if it has made more state, in its first step, than the plan has room for."""
        if self.options.budget is None:
            return
        held = sum(
            value._local_tensor.nbytes
            for weight in self._weights
            for value in optimizer.state.get(weight.shard, {}).values()
            if isinstance(value, DTensor)
        )
        shards = sum(map(_trained_bytes, self.units))
        if shards and held > self.options.states * shards:
            states = math.ceil(10 * held / shards) / 10
            warnings.warn(
                f"{type(optimizer).__name__} keeps more state than memory_budget has been planned "
                f"for. Pass optimizer_states={states:g} to hotpass.shard.",
                BudgetWarning,
                stacklevel=2,
            )

    def _sizes(self) -> dict[str, Any]:
        """The arguments of this rank's request."""
        kinds: dict[object, int] = {}
        units = [
            (*self._bytes(unit), kinds.setdefault(_kind(unit[0]), len(kinds)), is_layer, ranks)
            for unit, is_layer in zip(self.units, self._is_layer, strict=True)
            for ranks in [unit[0].layout.shards.count]
        ]
        shards = sum(w.part * w.stored_dtype.itemsize for w in self._weights)
        return {
            "zero_stage": self.options.zero_stage,
            "units": units,
            "fixed_bytes": shards + (_WORKSPACES if self._mesh.device.type == "cuda" else 0),
            "reduce_copies": self._mesh.everyone.reduce_copies,
            "offload": self.options.offload,
        }

    def _bytes(self, unit: list[Weight]) -> tuple[int, int, int]:
        """Of the unsharded weights, of their gradients, and of one rank's state for them."""
        count, trained = unit[0].layout.shards.count, _trained_bytes(unit)
        gathered = count * sum(w.part for w in unit) * unit[0].dtype.itemsize
        return gathered, count * trained, math.ceil(self.options.states * trained)

    def _refusal(self, budget: int, least: int) -> BudgetError:
        options = self.options
        return BudgetError(
            f"A step at ZeRO stage {options.zero_stage} on {self._mesh.everyone.count} ranks does "
            f"not fit memory_budget={format_bytes(budget)}. "
            f'The least that would do is "{format_bytes(least)}".',
            least=least,
        )


def _kind(weight: Weight) -> object:
    """Weights of different kinds cannot share a collective."""
    return weight.stored_dtype, weight.layout.shards, weight.layout.replicas


def _trained_bytes(unit: list[Weight]) -> int:
    """Of one rank's shards."""
    return sum(w.part for w in unit if w.shard.requires_grad) * unit[0].stored_dtype.itemsize
