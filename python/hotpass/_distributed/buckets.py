"""Weights that share their collectives.

Everything is allocated, filled and freed on the current stream. The process group orders its own
stream after that one when a collective starts, and that one after its own at the wait.
"""

from collections.abc import Sequence

import torch
from torch.profiler import record_function

from hotpass._distributed.collectives import Wait
from hotpass._distributed.weights import Weight


class Bucket:
    """Its weights have one dtype and the same groups. A buffer has one row for each shard rank."""

    def __init__(self, weights: Sequence[Weight], *, is_resident: bool) -> None:
        self.weights, self._is_resident = weights, is_resident
        self._shards, self.replicas = weights[0].layout.shards, weights[0].layout.replicas
        self.trained = [weight for weight in weights if weight.shard.requires_grad]
        self.is_present = False  # whether the unsharded weights have the shards' values
        self.holds = 0  # how many running modules or programs rely on that
        self.is_pinned = False  # it stays until the end of backward
        self.release_is_pending = False  # the schedule has released it, but it was held
        self._all_gather: Wait | None = None
        self._reduce_scatter: Wait | None = None

    def start_all_gather(self) -> None:
        """Every rank must call this, even one that already has the weights."""
        sources = [weight.local.reshape(-1) for weight in self.weights]
        sizes = [
            size
            for weight, source in zip(self.weights, sources, strict=True)
            for size in (source.numel(), weight.part - source.numel())
        ]
        rows = self.weights[0].rows.new_empty(self._shards.count, sum(sizes))
        torch._foreach_copy_(rows[self._shards.rank].split_with_sizes(sizes)[::2], sources)
        self._all_gather, self.release_is_pending = self._shards.start_all_gather(rows), False

    def wait_all_gather(self) -> None:
        if self._all_gather is None:
            return
        wait, self._all_gather = self._all_gather, None
        with record_function("hotpass.wait_for_weights"):
            rows = wait()
        if not self.is_present:
            self._unpack(rows)
            self.is_present = True

    def _unpack(self, rows: torch.Tensor) -> None:
        for weight in self.weights:
            weight.allocate()
        parts = [weight.part for weight in self.weights]
        if all(weight.outer <= 1 for weight in self.weights):
            torch.split_with_sizes_copy(rows, parts, 1, out=[w.rows for w in self.weights])
            return
        for weight, part in zip(self.weights, rows.split_with_sizes(parts, 1), strict=True):
            if weight.part:
                by_rank = weight.rows.view(weight.outer, len(rows), -1).transpose(0, 1)
                by_rank.copy_(part.view(by_rank.shape))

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
        count, first = self._shards.count, self.trained[0]
        weights = [weight for weight in self.trained if weight.part]
        found = {weight.gradient.dtype for weight in weights if weight.gradient is not None}
        common = found.pop() if len(found) == 1 else first.stored_dtype
        gradients = []
        for weight in weights:
            gradient = weight.gradient
            if gradient is None:
                gradient = first.rows.new_zeros(weight.unsharded.shape, dtype=common)
            if weight.layout.dim:
                gradient = gradient.reshape(weight.outer, count, -1).transpose(0, 1).contiguous()
            gradients.append(torch.atleast_1d(gradient).to(common))
        for weight in self.trained:
            weight.gradient = None
        rows = first.rows.new_empty(count, sum(w.part for w in weights), dtype=first.stored_dtype)
        if gradients:
            torch._chunk_cat(gradients, 0, count, out=rows)
        self._reduce_scatter = self._shards.start_reduce_scatter(rows)

    def wait_reduce_scatter(self) -> torch.Tensor:
        """Gives this rank's row, which `split` takes apart."""
        wait, self._reduce_scatter = self._reduce_scatter, None
        assert wait is not None
        with record_function("hotpass.wait_for_gradients"):
            return wait()

    def split(self, row: torch.Tensor) -> list[tuple[Weight, torch.Tensor]]:
        parts = row.split_with_sizes([weight.part for weight in self.trained])
        return [
            (weight, part[: weight.local.numel()].view(weight.local.shape))
            for weight, part in zip(self.trained, parts, strict=True)
        ]
