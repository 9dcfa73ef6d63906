"""Weights that share their collectives.

Everything is allocated, filled and freed on the current stream. The process group orders its own
stream after that one when a collective starts, and that one after its own at the wait.
"""

from collections.abc import Callable, Sequence

import torch
from torch.profiler import record_function

from hotpass._distributed.collectives import Collectives
from hotpass._distributed.weights import Weight, like_shard


class Bucket:
    def __init__(
        self, weights: Sequence[Weight], collectives: Collectives, *, is_resident: bool
    ) -> None:
        self.weights, self._collectives, self._is_resident = weights, collectives, is_resident
        self.trained = [weight for weight in weights if weight.shard.requires_grad]
        self.is_present = False  # whether the unsharded weights have the shards' values
        self.holds = 0  # how many running modules or programs rely on that
        self.is_pinned = False  # it stays until the end of backward
        self.release_is_pending = False  # the schedule has released it, but it was held
        self._all_gather: tuple[torch.Tensor, Callable[[], object]] | None = None
        self._reduce_scatter: Callable[[], torch.Tensor] | None = None

    @property
    def is_arriving(self) -> bool:
        return self._all_gather is not None

    def start_all_gather(self) -> None:
        """Every rank must call this, even one that already has the weights."""
        collectives, first = self._collectives, self.weights[0]
        sources = [weight.local.reshape(-1) for weight in self.weights]
        sizes = [
            size
            for weight, source in zip(self.weights, sources, strict=True)
            for size in (source.numel(), weight.part - source.numel())
        ]
        rows = first.rows.new_empty(collectives.count, sum(sizes))
        own = rows[collectives.rank]
        torch._foreach_copy_(own.split_with_sizes(sizes)[::2], sources)
        self._all_gather, self.release_is_pending = (
            (rows, collectives.all_gather(rows.view(-1), own)),
            False,
        )

    def wait_all_gather(self) -> None:
        if self._all_gather is None:
            return
        (rows, wait), self._all_gather = self._all_gather, None
        with record_function("hotpass.wait_for_weights"):
            wait()
        if not self.is_present:
            for weight in self.weights:
                weight.allocate()
            parts = [weight.part for weight in self.weights]
            torch.split_with_sizes_copy(rows, parts, 1, out=[w.rows for w in self.weights])
            self.is_present = True

    def release(self) -> None:
        self.release_is_pending = bool(self.holds) or self.is_pinned
        if not self.release_is_pending:
            self.drop()

    def drop(self) -> None:
        if self.is_present and not self._is_resident:
            for weight in self.weights:
                weight.free()
        self.is_present = self.is_pinned = self.release_is_pending = False

    def start_reduce_scatter(self) -> None:
        """Takes the gradients that have arrived, with zeros for the others."""
        collectives, dtype = self._collectives, self.trained[0].stored_dtype
        weights = [weight for weight in self.trained if weight.part]
        found = {weight.gradient.dtype for weight in weights if weight.gradient is not None}
        common = found.pop() if len(found) == 1 else dtype
        gradients = []
        for weight in weights:
            gradient = weight.gradient
            if gradient is None:
                gradient = torch.zeros(
                    weight.unsharded.shape, dtype=common, device=collectives.device
                )
            gradients.append(
                (gradient if gradient.ndim else gradient.expand(collectives.count)).to(common)
            )
        for weight in self.trained:
            weight.gradient = None
        width = sum(weight.part for weight in weights)
        rows = torch.empty(collectives.count, width, dtype=dtype, device=collectives.device)
        if gradients:
            torch._chunk_cat(gradients, 0, collectives.count, out=rows)
        self._reduce_scatter = collectives.reduce_scatter(rows)

    def wait_reduce_scatter(self, *, discards: bool = False) -> list[Weight]:
        """Adds the reduced gradients to the shards'. Gives the weights that had none before."""
        reduce_scatter, self._reduce_scatter = self._reduce_scatter, None
        assert reduce_scatter is not None
        with record_function("hotpass.wait_for_gradients"):
            reduced = reduce_scatter()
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
