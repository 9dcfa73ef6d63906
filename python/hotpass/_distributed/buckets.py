"""Weights that share their collectives.

Everything is allocated, filled and freed on the current stream. The process group orders its own
stream after that one when a collective starts, and that one after its own at the wait.
"""

from collections.abc import Callable, Sequence

import torch
from torch.profiler import record_function

from hotpass._distributed.ranks import Ranks
from hotpass._distributed.weights import Weight, like_shard


class Bucket:
    def __init__(self, weights: Sequence[Weight], ranks: Ranks, *, is_resident: bool) -> None:
        self.weights, self._ranks, self._is_resident = weights, ranks, is_resident
        self.trained = [weight for weight in weights if weight.shard.requires_grad]
        self.is_present = False  # whether the wholes hold the shards' values
        self.holds = 0  # how much running code relies on that
        self.is_pinned = False  # it stays until the end of backward
        self.is_due = False  # the schedule has released it, but it was held
        self._gather: tuple[torch.Tensor, Callable[[], object]] | None = None
        self._reduction: Callable[[], torch.Tensor] | None = None

    @property
    def is_arriving(self) -> bool:
        return self._gather is not None

    def gather(self) -> None:
        """Every rank must, whether or not it lacks the weights."""
        ranks, first = self._ranks, self.weights[0]
        sources = [weight.local.reshape(-1) for weight in self.weights]
        sizes = [
            size
            for weight, source in zip(self.weights, sources, strict=True)
            for size in (source.numel(), weight.part - source.numel())
        ]
        rows = first.rows.new_empty(ranks.count, sum(sizes))
        own = rows[ranks.rank]
        torch._foreach_copy_(own.split_with_sizes(sizes)[::2], sources)
        self._gather, self.is_due = (rows, ranks.gather(rows.view(-1), own)), False

    def use(self) -> None:
        if self._gather is None:
            return
        (rows, wait), self._gather = self._gather, None
        with record_function("hotpass.wait_for_weights"):
            wait()
        if not self.is_present:
            for weight in self.weights:
                weight.allocate()
            parts = [weight.part for weight in self.weights]
            torch.split_with_sizes_copy(rows, parts, 1, out=[w.rows for w in self.weights])
            self.is_present = True

    def release(self) -> None:
        self.is_due = bool(self.holds) or self.is_pinned
        if not self.is_due:
            self.drop()

    def drop(self) -> None:
        if self.is_present and not self._is_resident:
            for weight in self.weights:
                weight.free()
        self.is_present = self.is_pinned = self.is_due = False

    def reduce(self) -> None:
        """Takes the gradients that have arrived, with zeros for the others."""
        ranks, dtype = self._ranks, self.trained[0].stored_dtype
        weights = [weight for weight in self.trained if weight.part]
        found = {weight.gradient.dtype for weight in weights if weight.gradient is not None}
        common = found.pop() if len(found) == 1 else dtype
        gradients = []
        for weight in weights:
            gradient = weight.gradient
            if gradient is None:
                gradient = torch.zeros(weight.whole.shape, dtype=common, device=ranks.device)
            gradients.append(
                (gradient if gradient.ndim else gradient.expand(ranks.count)).to(common)
            )
        for weight in self.trained:
            weight.gradient = None
        width = sum(weight.part for weight in weights)
        rows = torch.empty(ranks.count, width, dtype=dtype, device=ranks.device)
        if gradients:
            torch._chunk_cat(gradients, 0, ranks.count, out=rows)
        self._reduction = ranks.average(rows)

    def settle(self, *, discards: bool = False) -> list[Weight]:
        """Adds the reduced gradients to the shards'. Gives the weights that had none before."""
        reduction, self._reduction = self._reduction, None
        assert reduction is not None
        with record_function("hotpass.wait_for_gradients"):
            reduced = reduction()
        if discards:
            return []
        new, totals, additions = [], [], []
        parts = reduced.split_with_sizes([weight.part for weight in self.trained])
        for weight, part in zip(self.trained, parts, strict=True):
            shard, local = weight.shard, weight.local
            gradient = part[: local.numel()].view(local.shape)
            if shard.grad is None:
                shard.grad = like_shard(gradient, shard)
                new.append(weight)
            else:
                totals.append(shard.grad._local_tensor)  # type: ignore[attr-defined]
                additions.append(gradient)
        if totals:
            torch._foreach_add_(totals, additions)
        return new
