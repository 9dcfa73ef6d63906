"""Takes gradients from their reduce-scatter to the shards."""

from collections.abc import Container

import torch
from torch.profiler import record_function

from hotpass._distributed.buckets import Bucket
from hotpass._distributed.collectives import Wait
from hotpass._distributed.weights import Weight


def has_hooks(weight: Weight) -> bool:
    return bool(weight.shard._backward_hooks or weight.shard._post_accumulate_grad_hooks)


class Gradients:
    """Adds most to `shard.grad` itself, which costs far less than a DTensor operator does.

    Those that something observes are held back, for autograd to accumulate after the pass.
    """

    def __init__(self) -> None:
        self.holds_all_back = False
        self._held_back: dict[Weight, torch.Tensor] = {}
        self._new: list[Weight] = []  # whose first gradient has come in this pass
        self._all_reduce: tuple[Bucket, Wait] | None = None

    def receive(self, bucket: Bucket, *, discards: bool = False) -> None:
        """Waits for the reduce-scatter. An all-reduce among replicas runs until the next call."""
        row = bucket.wait_reduce_scatter()
        self._wait_all_reduce(discards)
        if bucket.replicas.count > 1:
            self._all_reduce = bucket, bucket.replicas.start_all_reduce(row)
        elif not discards:
            self._add(bucket, row)

    def end_pass(self, used: Container[Weight], *, discards: bool = False) -> None:
        """As in one process, a weight that no rank has used gets no gradient."""
        self._wait_all_reduce(discards)
        for weight in self._new:
            if weight not in used and self._held_back.pop(weight, None) is None:
                weight.shard.grad = None
        self._new = []
        if discards:
            self._held_back = {}

    def take_held_back(self) -> dict[Weight, torch.Tensor]:
        held_back, self._held_back = self._held_back, {}
        return {weight: weight.like_shard(local) for weight, local in held_back.items()}

    def _wait_all_reduce(self, discards: bool) -> None:
        if self._all_reduce is not None:
            (bucket, wait), self._all_reduce = self._all_reduce, None
            with record_function("hotpass.wait_for_gradients"):
                row = wait()
            if not discards:
                self._add(bucket, row)

    def _add(self, bucket: Bucket, row: torch.Tensor) -> None:
        totals, additions = [], []
        for weight, gradient in bucket.split(row):
            # A second reference is from the shard's autograd node, which may have hooks of its own.
            is_observed = self.holds_all_back or has_hooks(weight) or weight.shard._use_count() > 1
            is_observed &= weight.shard.requires_grad
            total = self._held_back.get(weight)
            if total is None and not is_observed:
                total = weight.reduced_gradient()
            if total is not None:
                totals.append(total)
                additions.append(gradient)
                continue
            self._new.append(weight)
            if is_observed:
                self._held_back[weight] = gradient
            else:
                weight.shard.grad = weight.like_shard(gradient)
        if totals:
            torch._foreach_add_(totals, additions)
