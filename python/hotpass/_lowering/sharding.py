"""How a sharded model takes part in compiling the graphs that use its weights."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hotpass._lowering.core import Fitting, Traced
from hotpass._runtime.budget import GraphBudget
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.executable import Executable


class ShardedWeights(Fitting, Protocol):
    """The inputs of a graph that are all-gathered while it runs."""

    def follow(self, traced: Traced) -> None: ...
    def refuse_writes(self, written: Sequence[int]) -> None: ...
    def adapt(self, executable: Executable) -> Compiled: ...
    def around(
        self, function: Callable[..., Any], only_reads_inputs: bool
    ) -> Callable[..., Any]: ...


Finder = Callable[[Sequence[Any], GraphBudget | None], ShardedWeights | None]

_finder: Finder | None = None


def find_weights_with(finder: Finder) -> None:
    global _finder
    _finder = finder


def weights_among(inputs: Sequence[Any], budget: GraphBudget | None) -> ShardedWeights | None:
    return None if _finder is None else _finder(inputs, budget)
