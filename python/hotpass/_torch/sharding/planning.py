"""Has the ranks agree on a request, from which the core plans the same schedule on each."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotpass import _core
from hotpass._budget import format_bytes
from hotpass._errors import BudgetError, BudgetWarning
from hotpass._torch.sharding.ranks import Ranks
from hotpass._torch.sharding.weights import Weight

_STATES = 2  # for each element of a shard, as Adam keeps; the optimizer does not exist yet
_WORKSPACES = 128 << 20  # set aside on a GPU, for its libraries and the allocator's rounding

Passes = tuple[Any, Any]  # what a graph's forward and backward do, as the core describes it
Offer = Callable[[dict[Weight, int]], Passes]  # from the number of each weight's unit


@dataclass(frozen=True)
class Options:
    stage: int
    budget: int | None
    offload: bool


class Planner:
    def __init__(
        self, weights: Sequence[Weight], layers: Sequence[object], ranks: Ranks, options: Options
    ) -> None:
        """`layers` has each weight's layer, or None."""
        self._weights, self._ranks, self.options = weights, ranks, options
        units: dict[object, list[Weight]] = {}
        for weight, layer in zip(weights, layers, strict=True):
            key = weight if layer is None else (layer, weight.stored_dtype)
            units.setdefault(key, []).append(weight)
        self.units = list(units.values())
        self._is_layer = [not isinstance(key, Weight) for key in units]
        self.in_layers = {w for w, layer in zip(weights, layers, strict=True) if layer is not None}

    def shows_model(self, used: set[Weight]) -> bool:
        """Whether a graph that uses these weights is the model's step, and not a piece of it."""
        counted = self.in_layers or self._weights
        return 2 * sum(w.part for w in counted if w in used) > sum(w.part for w in counted)

    def agree(self, offer: Offer | None, *, trains: bool) -> _core.Schedule:
        """Follows the graph that needs the most memory. Only training is held to the budget."""
        ranks, options = self._ranks, self.options
        frozen = (weight.name for weight in self._weights if not weight.shard.requires_grad)
        ranks.expect_same({f"the freezing of {name}": "set" for name in frozen})
        numbers = {weight: number for number, unit in enumerate(self.units) for weight in unit}
        offers = [found for found in ranks.collect(offer and offer(numbers)) if found]
        nothing: Passes = (([], []), ([], []))
        forward, backward = max(offers, key=lambda o: max(o[0][0] + o[1][0]), default=nothing)

        budget = options.budget if trains else None
        kinds: dict[torch.dtype, int] = {}
        schedule = _core.plan_sharding(
            stage=options.stage,
            ranks=ranks.count,
            units=[
                (*self._bytes(unit), kinds.setdefault(unit[0].stored_dtype, len(kinds)), is_layer)
                for unit, is_layer in zip(self.units, self._is_layer, strict=True)
            ],
            fixed_bytes=sum(w.part * w.stored_dtype.itemsize for w in self._weights)
            + (_WORKSPACES if ranks.device.type == "cuda" else 0),
            reduce_copies=ranks.reduce_copies,
            forward=forward,
            backward=backward,
            # Without a graph nothing is known of the activations, which get all that is left.
            budget=budget if offers or budget is None else 0,
            offload=options.offload,
        )
        if budget is not None and schedule.peak_bytes > budget:
            raise self._refusal(budget, schedule.peak_bytes)
        if budget is not None and not offers:
            warnings.warn(
                "No rank has compiled this model as one graph, so its activations cannot be held "
                "to memory_budget. Its weights take the least memory that they can.",
                BudgetWarning,
                stacklevel=2,
            )
        return schedule

    def _bytes(self, unit: list[Weight]) -> tuple[int, int, int]:
        """Of the gathered weights, of their gradients, and of one rank's state for them."""
        count, first = self._ranks.count, unit[0]
        trained = sum(w.part for w in unit if w.shard.requires_grad) * first.stored_dtype.itemsize
        gathered = count * sum(w.part for w in unit) * first.dtype.itemsize
        return gathered, count * trained, _STATES * trained

    def _refusal(self, budget: int, least: int) -> BudgetError:
        options = self.options
        return BudgetError(
            f"A step at stage {options.stage} on {self._ranks.count} ranks does not fit "
            f"memory_budget={format_bytes(budget)}. "
            f'The least that would do is "{format_bytes(least)}".',
            least=least,
        )
