"""A sharded model's steps: when its passes begin and end, and what its modules hold meanwhile."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from hotpass._distributed.schedule_executor import Conductor, is_in_backward
from hotpass._distributed.weights import Weight
from hotpass._runtime.overlaps import storage_of


class _Running(threading.local):
    session: "Session | None" = None  # of the sharded model whose forward this thread is in


running = _Running()


class Session:
    def __init__(self, conductor: Conductor) -> None:
        self.conductor = conductor
        self.has_run_eagerly = False
        self._shows_wholes = False
        self._hooked: set[Weight] = set()
        self._versions = 0
        for register, hook in (
            (optimizers.register_optimizer_step_pre_hook, _before_optimizer_step),
            (optimizers.register_optimizer_step_post_hook, _after_optimizer_step),
        ):
            weakref.finalize(self, register(functools.partial(hook, weakref.ref(self))).remove)

    def weight_behind(self, value: object) -> Weight | None:
        """The weight that `value` is the whole of, or a view of that."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        tensor: Any = value
        has_storage = torch._C._has_storage(tensor)
        return self.conductor.by_storage.get(storage_of(tensor)) if has_storage else None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        conductor = self.conductor
        self._show(wholes=False)
        versions = 0
        for weight in conductor.weights:
            weight.find_shard()
            versions += weight.shard._version
        conductor.is_current &= versions == self._versions
        self._versions = versions
        conductor.begin_forward()
        for weight in conductor.weights:
            if weight.whole.requires_grad != weight.shard.requires_grad:
                self._follow_freezing(weight)
        outer, running.session = running.session, self
        try:
            self._show(wholes=True)
            yield
        finally:
            running.session = outer
            self._show(wholes=False)
        conductor.end_forward()

    @torch.compiler.disable
    def expect_backward(self, *unused: Any) -> None:
        """Makes sure that a backward pass is under way, and that it ends with autograd's."""
        if self.conductor.begin_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
            self._show(wholes=self.has_run_eagerly)  # `checkpoint` may call modules again

    def enter_eager(self, name: str) -> None:
        """Comes before eager code uses weights."""
        self.has_run_eagerly = True
        if running.session is self:
            return
        if not is_in_backward():
            raise RuntimeError(
                f"{name} is part of a sharded model, and has its weights only while the "
                "model itself is being called."
            )
        self.expect_backward()
        self._show(wholes=True)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks the backward passes inside as ones that no optimizer step follows."""
        conductor = self.conductor
        outer, conductor.accumulates = conductor.accumulates, True
        try:
            yield
        finally:
            conductor.accumulates = outer

    @torch.compiler.disable
    def _end_backward(self) -> None:
        self._show(wholes=False)
        self.conductor.end_backward()

    def _show(self, *, wholes: bool) -> None:
        if wholes != self._shows_wholes:
            self._shows_wholes = wholes
            for weight in self.conductor.weights:
                weight.show(weight.whole if wholes else weight.shard)

    def _follow_freezing(self, weight: Weight) -> None:
        weight.whole.requires_grad_(weight.shard.requires_grad)
        weight.gradient = None
        if weight not in self._hooked:
            self._hooked.add(weight)
            # Autograd's references are hidden from the garbage collector.
            hook = functools.partial(_take_gradient, weakref.ref(self))
            weight.whole.register_post_accumulate_grad_hook(hook)


@torch.compiler.disable
def _take_gradient(owner: "weakref.ref[Session]", whole: torch.Tensor) -> None:
    session = owner()
    if session is not None and whole.grad is not None:
        session.expect_backward()
        gradient, whole.grad = whole.grad, None
        session.conductor.deliver([(session.conductor.by_storage[storage_of(whole)], gradient)])


@torch.compiler.disable
def _before_optimizer_step(
    owner: "weakref.ref[Session]", optimizer: torch.optim.Optimizer, *unused: Any
) -> None:
    """A fused optimizer leaves no other sign that it has changed the shards."""
    session = owner()
    if session is None:
        return
    conductor = session.conductor
    conductor.is_current = False
    if conductor.offload is not None:
        conductor.offload.watch(optimizer)
        conductor.offload.restore_all()


@torch.compiler.disable
def _after_optimizer_step(
    owner: "weakref.ref[Session]", optimizer: torch.optim.Optimizer, *unused: Any
) -> None:
    if (session := owner()) is not None:
        session.conductor.planner.check_optimizer(optimizer)
