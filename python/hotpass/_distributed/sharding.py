"""The state of one sharded model: when its passes begin and end, and what its modules hold."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from hotpass._distributed.schedule_executor import ScheduleExecutor, is_in_backward
from hotpass._distributed.weights import Weight
from hotpass._runtime.overlaps import storage_of


class _Active(threading.local):
    sharding: "Sharding | None" = None  # of the sharded model whose forward this thread is in


active = _Active()


class Sharding:
    def __init__(self, executor: ScheduleExecutor) -> None:
        self.executor = executor
        self.has_run_eagerly = False
        self._shows_unsharded = False
        self._hooked: set[Weight] = set()
        self._versions = 0
        for register, hook in (
            (optimizers.register_optimizer_step_pre_hook, _before_optimizer_step),
            (optimizers.register_optimizer_step_post_hook, _after_optimizer_step),
        ):
            weakref.finalize(self, register(functools.partial(hook, weakref.ref(self))).remove)

    def weight_behind(self, value: object) -> Weight | None:
        """The weight that `value` is the unsharded form of, or a view of that."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        tensor: Any = value
        has_storage = torch._C._has_storage(tensor)
        return self.executor.by_storage.get(storage_of(tensor)) if has_storage else None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        executor = self.executor
        self._show(unsharded=False)
        versions = 0
        for weight in executor.weights:
            weight.find_shard()
            versions += weight.shard._version
        executor.is_current &= versions == self._versions
        self._versions = versions
        executor.begin_forward()
        for weight in executor.weights:
            if weight.unsharded.requires_grad != weight.shard.requires_grad:
                self._follow_freezing(weight)
        outer, active.sharding = active.sharding, self
        try:
            self._show(unsharded=True)
            yield
        finally:
            active.sharding = outer
            self._show(unsharded=False)
        executor.end_forward()

    @torch.compiler.disable
    def expect_backward(self, *unused: Any) -> None:
        """Makes sure that a backward pass is under way, and that it ends with autograd's."""
        if self.executor.begin_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
            self._show(unsharded=self.has_run_eagerly)  # `checkpoint` may call modules again

    def enter_eager(self, name: str) -> None:
        """Comes before eager code uses weights."""
        self.has_run_eagerly = True
        if active.sharding is self:
            return
        if not is_in_backward():
            raise RuntimeError(
                f"{name} is part of a sharded model, and has its weights only while the "
                "model itself is being called."
            )
        self.expect_backward()
        self._show(unsharded=True)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks the backward passes inside as ones that no optimizer step follows."""
        executor = self.executor
        outer, executor.accumulates = executor.accumulates, True
        try:
            yield
        finally:
            executor.accumulates = outer

    @torch.compiler.disable
    def _end_backward(self) -> None:
        self._show(unsharded=False)
        self.executor.end_backward()

    def _show(self, *, unsharded: bool) -> None:
        if unsharded != self._shows_unsharded:
            self._shows_unsharded = unsharded
            for weight in self.executor.weights:
                weight.show(weight.unsharded if unsharded else weight.shard)

    def _follow_freezing(self, weight: Weight) -> None:
        weight.unsharded.requires_grad_(weight.shard.requires_grad)
        weight.gradient = None
        if weight not in self._hooked:
            self._hooked.add(weight)
            # Autograd's references are hidden from the garbage collector.
            hook = functools.partial(_take_gradient, weakref.ref(self))
            weight.unsharded.register_post_accumulate_grad_hook(hook)


@torch.compiler.disable
def _take_gradient(owner: "weakref.ref[Sharding]", unsharded: torch.Tensor) -> None:
    sharding = owner()
    if sharding is not None and unsharded.grad is not None:
        sharding.expect_backward()
        gradient, unsharded.grad = unsharded.grad, None
        sharding.executor.deliver([(sharding.executor.by_storage[storage_of(unsharded)], gradient)])


@torch.compiler.disable
def _before_optimizer_step(
    owner: "weakref.ref[Sharding]", optimizer: torch.optim.Optimizer, *unused: Any
) -> None:
    """A fused optimizer leaves no other sign that it has changed the shards."""
    sharding = owner()
    if sharding is None:
        return
    executor = sharding.executor
    executor.is_current = False
    if executor.offload is not None:
        executor.offload.watch(optimizer)
        executor.offload.reload_all()


@torch.compiler.disable
def _after_optimizer_step(
    owner: "weakref.ref[Sharding]", optimizer: torch.optim.Optimizer, *unused: Any
) -> None:
    if (sharding := owner()) is not None:
        sharding.executor.planner.check_optimizer(optimizer)
