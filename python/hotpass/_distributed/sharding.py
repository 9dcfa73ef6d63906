"""The state of one sharded model: when its passes begin and end, and what its modules hold."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from hotpass._distributed.entries import Phase, is_in_backward
from hotpass._distributed.layers import Structure
from hotpass._distributed.mesh import Mesh
from hotpass._distributed.planning import Options, Planner
from hotpass._distributed.schedule_executor import ScheduleExecutor
from hotpass._distributed.weights import Weight
from hotpass._runtime.overlaps import storage_of


class _Active(threading.local):
    sharding: "Sharding | None" = None  # of the model whose forward this thread is in


active = _Active()
_live: "weakref.WeakValueDictionary[int, Sharding]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def live_shardings() -> list["Sharding"]:
    """In the order of their making, which is the same on every rank."""
    return list(_live.values())


class PeersRunEagerly(Exception):
    """Abandons a compiled forward at its start."""


class Sharding:
    executor: ScheduleExecutor
    structure: Structure

    def __init__(self, mesh: Mesh, options: Options, dtype: torch.dtype | None) -> None:
        self.mesh, self.options, self.dtype = mesh, options, dtype
        self.weights: Sequence[Weight] = ()
        self.is_in_forward = False
        self.is_in_program = False  # compiled code, which asks for its weights itself
        self.has_run_eagerly = False
        self.shows_plain = False  # whole parameters, while a checkpoint is being written
        self.wanted: set[Weight] = set()  # those that `backward(inputs=...)` names
        self._shows_unsharded = False
        self._must_agree_on_eager = False
        self._pinned: set[Weight] = set()  # that eager code may have saved for a backward
        self._has_had_backward = False
        self._hooked: set[Weight] = set()

    def manage(self, model: nn.Module, weights: Sequence[Weight], layers: Sequence[object]) -> None:
        """`layers` has each weight's layer, or None."""
        self.weights, self.structure = weights, Structure(model)
        planner = Planner(weights, layers, self.mesh, self.options)
        self.executor = ScheduleExecutor(weights, planner, self.mesh)
        if self not in _live.values():
            _live[next(_numbers)] = self

    def weights_by_shard(self) -> dict[int, Weight]:
        """By the shard's `id`."""
        return {id(weight.shard): weight for weight in self.weights}

    def weight_behind(self, value: object) -> Weight | None:
        """The weight that `value` is the unsharded form of, or a view of that."""
        if type(value) not in (torch.Tensor, nn.Parameter):
            return None
        tensor: Any = value
        has_storage = torch._C._has_storage(tensor)
        return self.executor.by_storage.get(storage_of(tensor)) if has_storage else None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks the backward passes inside as ones that no optimizer step follows."""
        executor = self.executor
        outer, executor.accumulates = executor.accumulates, True
        try:
            yield
        finally:
            executor.accumulates = outer

    # --- Forward ---

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        executor = self.executor
        self._show(unsharded=False)
        for weight in self.weights:
            executor.is_current &= not weight.find_shard()
            weight.follow_version()
        self._refuse_new_parameters()
        self._meet_other_models()
        executor.begin_forward()
        if torch.is_grad_enabled():
            self._follow_freezing()
            if self._has_had_backward and not is_in_backward():
                self._pinned, self._has_had_backward = set(), False
        self._must_agree_on_eager = bool(self.mesh.tensor_axes or self.mesh.expert_axes)
        outer, active.sharding, self.is_in_forward = active.sharding, self, True
        try:
            self._show(unsharded=True)
            yield
            self._refuse_assignments()
        finally:
            active.sharding, self.is_in_forward = outer, False
            self._show(unsharded=False)
        self.agree_on_eager(is_eager=False)
        executor.end_forward()

    def agree_on_eager(self, *, is_eager: bool) -> bool:
        """Comes before anything else that a forward does with other ranks. Gives whether a rank of
        this model-parallel group has begun it eagerly, in which case all must: eager code repeats
        the collectives inside a `checkpoint`, and compiled code does not."""
        must_agree, self._must_agree_on_eager = self._must_agree_on_eager, False
        return must_agree and self.mesh.any_peer(is_eager)

    def before_collective(self) -> None:
        self.agree_on_eager(is_eager=False)
        self.executor.before_collective()

    def _refuse_new_parameters(self) -> None:
        if not self.structure.has_changed():
            return
        known = self.weights_by_shard()
        for name, parameter in self.structure.model.named_parameters():
            if parameter.requires_grad and id(parameter) not in known:
                raise ValueError(
                    f"{name} was added after hotpass.shard, and its gradient would not be averaged "
                    "over the ranks. Change the model, or add its adapters, first."
                )
        self.structure = Structure(self.structure.model)

    def _refuse_assignments(self) -> None:
        for storage, weight in self.executor.by_storage.items():
            module, name = weight.places[0]
            form = module._parameters.get(name)
            if form is not weight.unsharded or storage_of(form) != storage:
                raise write_error(weight.name)

    def _meet_other_models(self) -> None:
        """To another model that is in the middle of a pass, this one's collectives are foreign."""
        for other in live_shardings():
            if other is not self:
                other.executor.before_collective(is_the_models=False)

    # --- Backward ---

    @torch.compiler.disable
    def expect_backward(self, *unused: Any) -> None:
        """Makes sure that a backward pass is under way, and that it ends with autograd's."""
        executor = self.executor
        if executor.phase is Phase.BACKWARD:
            return
        self._meet_other_models()
        self._follow_freezing()
        executor.begin_backward()
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        self._show(unsharded=self.has_run_eagerly)  # `checkpoint` may call modules again
        self._has_had_backward = True
        if self._pinned:  # an earlier backward, or a later forward, may have freed them
            self._refuse_second_derivative()
            buckets = executor.buckets_of(self._pinned)
            executor.pin([number for number in buckets if not executor.buckets[number].is_present])

    @torch.compiler.disable
    def _end_backward(self) -> None:
        self._show(unsharded=False)
        self.executor.end_backward()
        self._refuse_originals()
        self.executor.accumulate_held_back()

    def _refuse_originals(self) -> None:
        for weight in self.weights:
            if (original := weight.original()) is not None and original.grad is not None:
                raise RuntimeError(
                    f"The loss uses {weight.name} as it was before hotpass.shard, through a "
                    "reference that was kept in a list or a closure. Read it from its module."
                )

    def abandon_backward(self) -> None:
        """After an exception, leaves the shards in the modules and the gradients in reach."""
        if self.executor.phase is Phase.BACKWARD and not self.is_in_forward:
            self._show(unsharded=False)
            self.executor.publish_gradients()

    def _refuse_second_derivative(self) -> None:
        if torch.is_grad_enabled() and self.options.zero_stage == 3:
            raise RuntimeError(
                "hotpass.shard at ZeRO stage 3 frees the weights that a second derivative would "
                "need, so it cannot take create_graph=True. Use stage 2."
            )

    def _follow_freezing(self) -> None:
        for weight in self.weights:
            if weight.unsharded.requires_grad != weight.shard.requires_grad:
                weight.unsharded.requires_grad_(weight.shard.requires_grad)
                if weight not in self._hooked:
                    self._hooked.add(weight)
                    # Autograd's references are hidden from the garbage collector.
                    hook = functools.partial(_take_gradient, weakref.ref(self))
                    vars(hook)["takes_none"] = True  # for `_runtime/backward_pass.py`
                    weight.unsharded.register_post_accumulate_grad_hook(hook)

    # --- Eager code ---

    def enter_eager(self, name: str) -> None:
        """Comes before eager code uses weights."""
        self.has_run_eagerly = True
        if active.sharding is self:
            self.agree_on_eager(is_eager=True)
            return
        if not is_in_backward():
            raise RuntimeError(
                f"{name} is part of a sharded model, and has its weights only while the "
                "model itself is being called."
            )
        self.expect_backward()
        self._show(unsharded=True)

    def hold_saved(self, weights: Sequence[Weight]) -> None:
        """Comes before an autograd node reads weights that it has saved."""
        self._refuse_second_derivative()
        self.enter_eager(weights[-1].name)
        self.executor.hold_for_node(self.executor.buckets_of(weights))

    def pin(self, weights: Sequence[Weight]) -> None:
        """Has weights that no module holds gathered until the end of backward."""
        self.has_run_eagerly = True
        self.agree_on_eager(is_eager=False)
        executor = self.executor
        executor.pin(executor.buckets_of(weights))
        if self.options.zero_stage == 3 and executor.trains:
            self._pinned.update(weights)

    def _show(self, *, unsharded: bool) -> None:
        if unsharded != self._shows_unsharded:
            self._shows_unsharded = unsharded
            for weight in self.weights:
                weight.show(weight.unsharded if unsharded else weight.shard)


def write_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"forward writes into {name}. Under hotpass.shard that is a copy, so the write "
        "would be lost. Make it between steps, on the shard."
    )


@torch.compiler.disable
def _take_gradient(owner: "weakref.ref[Sharding]", unsharded: torch.Tensor) -> None:
    sharding = owner()
    if sharding is not None and unsharded.grad is not None:
        sharding.expect_backward()
        gradient, unsharded.grad = unsharded.grad, None
        executor = sharding.executor
        executor.deliver([(executor.by_storage[storage_of(unsharded)], gradient)])
