"""The collectives among the ranks that share a model."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


class Collectives:
    """Has process groups of its own, so that no collective of the user's can pair with ours.

    Weights and gradients go through one like the default group. Votes go through Gloo, so that
    reading one does not wait for a GPU.
    """

    def __init__(self, device: torch.device) -> None:
        world: Any = dist.group.WORLD
        self.device, self.rank, self.count = device, dist.get_rank(), dist.get_world_size()
        self.mesh = DeviceMesh.from_group(world, device.type)
        backend = world._get_backend(device)
        is_fake = dist.get_backend() == "fake"
        timeout = None if is_fake else backend.options._timeout
        self._data: Any = dist.new_group(timeout=timeout)
        self._host: Any = self._data if is_fake else dist.new_group(backend="gloo", timeout=timeout)
        # Gloo's reduce-scatter is an all-reduce, which sends twice what an all-to-all does.
        self._uses_all_to_all = device.type == "cpu" and not is_fake
        self.reduce_copies = 2 if self._uses_all_to_all else 1

    def all_gather(self, full: torch.Tensor, own: torch.Tensor) -> Callable[[], object]:
        """Starts to fill `full` with each rank's part. Gives a function that waits for it."""
        work: Any = dist.all_gather_into_tensor(full, own, self._data, async_op=True)
        return work.wait  # type: ignore[no-any-return]

    def reduce_scatter(self, rows: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts to average this rank's row over all ranks. Gives a function that waits for it."""
        scales_first = rows.dtype == torch.float16  # whose sum could overflow
        if scales_first:
            rows.div_(self.count)
        work: Any
        if self._uses_all_to_all:
            result = torch.empty_like(rows)
            work = dist.all_to_all_single(result, rows, group=self._data, async_op=True)
        else:
            result = torch.empty_like(rows[0])
            work = dist.reduce_scatter_tensor(
                result, rows.view(-1), group=self._data, async_op=True
            )

        # Holding `rows` until the wait keeps its memory from being reused on another stream.
        def finish(held: torch.Tensor = rows) -> torch.Tensor:
            work.wait()
            total = result.sum(0) if self._uses_all_to_all else result
            return total if scales_first else total.div_(self.count)

        return finish

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives a contiguous tensor the values that it has on rank 0."""
        if tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0, self._data)

    def vote(self, flags: list[bool]) -> list[bool]:
        """Whether each flag is set on any rank."""
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._host)
        return [bool(vote) for vote in votes.tolist()]

    def all_gather_object(self, value: T) -> list[T]:
        """Each rank's `value`."""
        values = [value] * self.count
        if self._host is not self._data:
            dist.all_gather_object(values, value, self._host)
        return values

    def expect_same(self, facts: Mapping[str, str]) -> None:
        """Raises on every rank unless all have the same facts in the same order."""
        first, *others = self.all_gather_object(dict(facts))
        for rank, other in enumerate(others, 1):
            if difference := _difference(first, other, rank):
                raise ValueError(
                    f"hotpass.shard needs the same model on every rank, but {difference}"
                )


def _difference(first: Mapping[str, str], other: Mapping[str, str], rank: int) -> str | None:
    for subject in itertools.chain(first, other):
        ours, theirs = first.get(subject, "missing"), other.get(subject, "missing")
        if ours != theirs:
            return f"{subject} is {ours} on rank 0 and {theirs} on rank {rank}"
    for ours, theirs in zip(first, other, strict=True):
        if ours != theirs:
            return f"rank 0 has {ours} where rank {rank} has {theirs}"
    return None
