"""The collectives that move weights and gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Wait = Callable[[], torch.Tensor]


class Group:
    """Some ranks, with a process group of their own that no collective of the user's can pair with.

    Without a process group it is this rank alone. Each `start_` method gives a function that waits
    for the collective and returns its result.
    """

    def __init__(self, process_group: Any, device: torch.device) -> None:
        self.process_group, self._device = process_group, device
        self.rank = 0 if process_group is None else process_group.rank()
        self.count = 1 if process_group is None else process_group.size()
        self.is_real = process_group is not None and dist.get_backend(process_group) != "fake"
        # Gloo's reduce-scatter is an all-reduce, which sends twice what an all-to-all does.
        self._uses_all_to_all = self.is_real and device.type == "cpu"
        self.reduce_copies = 2 if self._uses_all_to_all else 1

    def start_all_gather(self, rows: torch.Tensor) -> Wait:
        """Each rank has filled its own row, and gets the others."""
        if self.process_group is None:
            return lambda: rows
        work = dist.all_gather_into_tensor(
            rows.view(-1), rows[self.rank], self.process_group, async_op=True
        )
        return _after(work, lambda: rows)

    def start_reduce_scatter(self, rows: torch.Tensor) -> Wait:
        """Each rank gets the mean of its own row over all ranks."""
        if self.process_group is None:
            return lambda: rows[0]
        finish_mean = self._start_mean(rows)
        if self._uses_all_to_all:
            result = torch.empty_like(rows)
            work = dist.all_to_all_single(result, rows, group=self.process_group, async_op=True)
            return _after(work, lambda: finish_mean(result.sum(0)), held=rows)
        result = torch.empty_like(rows[0])
        work = dist.reduce_scatter_tensor(
            result, rows.view(-1), group=self.process_group, async_op=True
        )
        return _after(work, lambda: finish_mean(result), held=rows)

    def start_all_reduce(self, tensor: torch.Tensor) -> Wait:
        """Replaces `tensor` by its mean over all ranks."""
        finish_mean = self._start_mean(tensor)
        work = dist.all_reduce(tensor, group=self.process_group, async_op=True)
        return _after(work, lambda: finish_mean(tensor))

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives a contiguous tensor the values that it has on the first rank."""
        if tensor.numel() and self.is_real:
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=self.process_group, group_src=0)

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.is_real:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                dist.all_gather_object(values, value, self.process_group)
        return values

    def _start_mean(self, terms: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """Gives what turns their sum into the mean. A float16 sum could overflow."""
        if terms.dtype == torch.float16:
            terms.div_(self.count)
            return lambda total: total
        return lambda total: total.div_(self.count)


def _after(work: Any, result: Wait, held: torch.Tensor | None = None) -> Wait:
    """Holding an input until the wait keeps its memory from being reused on another stream."""

    def wait(_: object = held) -> torch.Tensor:
        work.wait()
        return result()

    return wait
