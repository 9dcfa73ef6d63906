"""Takes one rank through the schedule, in lockstep with the others whatever code it runs.

Compiled and eager code only say which weights they need and which gradients they have. To meet a
need, the executor runs every entry up to the one that provides it, so all ranks start the same
collectives in the same order. The end of a pass runs the rest.

A rank may need weights that the pass has already released, or get a gradient that it has already
reduced. The ranks vote at the end of each pass, and make up for that together.
"""

import contextlib
import enum
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch._C import _DisableAutocast, _DisableTorchDispatch

from hotpass import _core
from hotpass._distributed.buckets import Bucket
from hotpass._distributed.collectives import Collectives
from hotpass._distributed.offload import Offload
from hotpass._distributed.planning import Candidate, Options, Planner
from hotpass._distributed.weights import Weight
from hotpass._runtime.overlaps import storage_of


class Entry(str, enum.Enum):
    """The kinds of entry in src/sharding/schedule.h, by the names that the report gives them."""

    ALL_GATHER = "gather"
    WAIT_ALL_GATHER = "use"
    RELEASE = "release"
    REDUCE_SCATTER = "reduce"
    WAIT_REDUCE_SCATTER = "settle"
    OFFLOAD = "evict"
    WAIT_OFFLOAD = "vacate"
    RELOAD = "restore"


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with torch.no_grad(), _DisableAutocast(), _DisableTorchDispatch():
        yield


class ScheduleExecutor:
    def __init__(
        self,
        weights: Sequence[Weight],
        planner: Planner,
        collectives: Collectives,
        options: Options,
    ) -> None:
        self.weights, self.planner, self.collectives, self.zero_stage = (
            weights,
            planner,
            collectives,
            options.zero_stage,
        )
        self.offload = Offload(collectives.device) if options.offload else None
        self.by_storage = {storage_of(weight.rows): weight for weight in weights}
        self.schedule: _core.Schedule | None = None
        self.buckets: list[Bucket] = []
        self.phase = Phase.IDLE
        self.accumulates = False  # inside `no_sync`
        self.is_current = (
            False  # whether the shards are known not to have changed since an all-gather
        )

        self._planned_for: tuple[bool, ...] = ()  # which weights were trained
        self._is_provisional = False  # planned from a forward that had no backward
        self._trains = False  # whether the last forward had gradients enabled
        self._entries: Sequence[tuple[str, int]] = ()
        self._uses: dict[int, int] = {}  # the position of each bucket's wait for its all-gather
        self._cursor = 0
        self._finished: set[int] = set()  # buckets that compiled code is done with
        self._arrived: set[Weight] = set()  # whose gradients have, in this round
        self._reduced: set[Weight] = set()  # for which this rank has sent a gradient
        self._new: list[Weight] = []  # whose shards have been given their first gradient
        self._outside: set[int] = set()  # buckets that are used outside the graph that was planned
        self._held_for_node: list[int] = []
        self._discards = False
        self._has_deferred = False  # whether the last backward has left its gradients unreduced

    # --- Passes ---

    def begin_forward(self) -> None:
        self._close_pass()
        trained = tuple(weight.shard.requires_grad for weight in self.weights)
        self._trains = torch.is_grad_enabled()
        is_stale = trained != self._planned_for or (self._is_provisional and self._trains)
        if not self._has_deferred:  # what one rank alone has changed must not make it act alone
            with _unobserved():
                is_stale, has_changed = self.collectives.vote([is_stale, not self.is_current])
            self.is_current = not has_changed
        elif is_stale:
            raise RuntimeError(
                "At ZeRO stage 1, parameters cannot be frozen or unfrozen while gradients "
                "accumulate. Do it after the backward that is outside no_sync()."
            )
        if is_stale:
            self._reload_state()
            self.schedule, self._planned_for, self.is_current = None, trained, False
        self.phase = Phase.FORWARD
        if self.zero_stage < 3 and self.is_current:
            return self._begin([])
        self._drop_all()
        if self.schedule is not None:
            self._begin(self.schedule.forward)

    def plan(self, candidate: Candidate | None) -> None:
        """Comes before a forward's first collective, unless there is a schedule."""
        try:
            with _unobserved():
                schedule = self.planner.agree(candidate, trains=self._trains)
        except BaseException:
            self.phase = Phase.IDLE
            raise
        self.buckets, self._outside = [], set()
        for number, units in enumerate(schedule.buckets):
            weights = [weight for unit in units for weight in self.planner.units[unit]]
            self.buckets.append(Bucket(weights, self.collectives, is_resident=self.zero_stage < 3))
            for weight in weights:
                weight.bucket = number
        self.schedule, self._is_provisional = schedule, not self._trains
        self._begin(schedule.forward)

    def end_forward(self) -> None:
        if self.schedule is None:
            self.plan(None)
        self._finish_pass()
        if self.zero_stage == 3 and not self._trains:
            self._drop_all()

    def begin_backward(self) -> bool:
        """Is called at every sign of a backward. Gives whether this is the first."""
        if self.phase is Phase.BACKWARD:
            return False
        self._close_pass()
        if self.schedule is None:
            self.phase = Phase.FORWARD
            self.plan(None)
            self._finish_pass()
        assert self.schedule is not None
        self.phase, self.is_current = Phase.BACKWARD, self.accumulates
        self._has_deferred = self._defers_reduction
        self._begin([] if self._defers_reduction else self.schedule.backward)
        return True

    def end_backward(self) -> None:
        self.hold_for_node([])
        if self.phase is Phase.BACKWARD:
            self._finish_backward()

    def _finish_backward(self) -> None:
        self._finish_pass()
        if self.zero_stage == 3:
            self._drop_all()
        if not self.accumulates:
            self._reload_state()

    @property
    def _defers_reduction(self) -> bool:
        return self.zero_stage == 1 and self.accumulates

    def _close_pass(self) -> None:
        """Ends a pass that an exception has cut short, or that `checkpoint` has interrupted."""
        if self.phase is Phase.FORWARD and self.schedule is None:
            self.phase = Phase.IDLE
        elif self.phase is Phase.FORWARD:
            self._finish_pass()
        elif self.phase is Phase.BACKWARD and is_in_backward():
            self._finish_backward()  # the running autograd node keeps the weights that it holds
        elif self.phase is Phase.BACKWARD:
            self._discards = True
            try:
                self.end_backward()
            finally:
                self._discards = False

    def _begin(self, entries: Sequence[tuple[str, int]]) -> None:
        self._entries, self._cursor = entries, 0
        self._uses = {
            bucket: k for k, (kind, bucket) in enumerate(entries) if kind == Entry.WAIT_ALL_GATHER
        }
        self._finished, self._arrived = set(), set()
        self._run_ahead()

    def _finish_pass(self) -> None:
        while (result := self._vote(lacks_weights=False)) is None:
            self._repeat()
        late, used = result
        with _unobserved():
            for bucket in late:
                self._perform(Entry.REDUCE_SCATTER, bucket)
                self._perform(Entry.WAIT_REDUCE_SCATTER, bucket)
        # As in one process, a weight that nothing has used gets no gradient.
        for weight in self._new:
            if weight not in used:
                weight.shard.grad = None
        self._new, self._reduced, self.phase = [], set(), Phase.IDLE

    def _vote(self, *, lacks_weights: bool) -> tuple[list[int], set[Weight]] | None:
        """Runs the rest of the pass. Gives None if any rank lacks weights. Otherwise gives the
        buckets with gradients still to reduce, and the weights that have had one anywhere."""
        self._run_until(len(self._entries))
        with _unobserved():
            if self.phase is Phase.FORWARD:
                is_over = self.zero_stage < 3 or not self.collectives.vote([lacks_weights])[0]
                return ([], set()) if is_over else None
            if self._defers_reduction:
                return [], set()
            late = [any(w.gradient is not None for w in b.trained) for b in self.buckets]
            used = [w in self._reduced or w.gradient is not None for w in self.weights]
            again, *flags = self.collectives.vote([lacks_weights, *late, *used])
        if again:
            return None
        return (
            [bucket for bucket, flag in enumerate(flags[: len(late)]) if flag],
            {weight for weight, flag in zip(self.weights, flags[len(late) :], strict=True) if flag},
        )

    def _repeat(self) -> None:
        assert self.schedule is not None
        self._begin(self.schedule.forward if self.phase is Phase.FORWARD else self.schedule.repeat)

    def _drop_all(self) -> None:
        for bucket in self.buckets:
            if not bucket.holds:
                bucket.drop()

    def _reload_state(self) -> None:
        if self.offload is not None:
            with _unobserved():
                self.offload.reload_all()

    # --- What running code says ---

    def buckets_of(self, weights: Iterable[Weight]) -> list[int]:
        if self.schedule is None:
            self.plan(None)
        return sorted({weight.bucket for weight in weights})

    def hold(self, buckets: Sequence[int]) -> None:
        """Has these buckets gathered, and keeps them so until `unhold`."""
        for number in buckets:
            self.buckets[number].holds += 1
        try:
            for number in sorted(buckets, key=lambda number: self._uses.get(number, 0)):
                self._provide(number)
        except BaseException:
            self.unhold(buckets)
            raise

    def unhold(self, buckets: Iterable[int], *, is_last_use: bool = False) -> None:
        for number in buckets:
            bucket = self.buckets[number]
            bucket.holds -= 1
            if bucket.release_is_pending:
                bucket.release()
            if is_last_use:
                self._finished.add(number)
        if is_last_use:
            self._run_ahead()

    def hold_for_node(self, buckets: list[int]) -> None:
        """Holds these buckets for the running autograd node, and lets go of those of the last."""
        if buckets != self._held_for_node:
            earlier, self._held_for_node = self._held_for_node, []
            self.unhold(number for number in earlier if number not in buckets)
            self.hold(buckets)
            self.unhold(number for number in earlier if number in buckets)
            self._held_for_node = buckets

    def pin(self, buckets: Sequence[int]) -> None:
        """Has these buckets gathered until the end of backward."""
        self.hold(buckets)
        for number in buckets:
            self.buckets[number].is_pinned = True
        self.unhold(buckets)

    def deliver(self, gradients: Iterable[tuple[Weight, torch.Tensor | None]]) -> None:
        with _unobserved():
            for weight, gradient in gradients:
                self._arrived.add(weight)
                if gradient is not None:
                    weight.add_gradient(gradient)
        self._run_ahead()

    # --- Entries ---

    def _provide(self, number: int) -> None:
        bucket = self.buckets[number]
        self._run_until(self._uses.get(number, -1) + 1)
        if bucket.is_present:
            return
        if self.phase is Phase.FORWARD and self.planner.in_layers.isdisjoint(bucket.weights):
            self._outside.add(number)  # a tied head after a graph break, say
        elif self._trains:
            warnings.warn(
                f"hotpass.shard needs {bucket.weights[0].name} again after releasing it, and so "
                "repeats the pass's collectives. A step is fastest if it has one forward and one "
                "backward, which use the layers in the order of the first step.",
                stacklevel=1,
            )
        self._vote(lacks_weights=True)
        self._repeat()
        self._run_until(self._uses[number] + 1)

    def _run_until(self, position: int) -> None:
        if self._cursor < position:
            with _unobserved():
                while self._cursor < position:
                    self._cursor += 1
                    self._perform(*self._entries[self._cursor - 1])

    def _run_ahead(self) -> None:
        """Runs entries for as long as they wait for nothing that is still to come on this rank."""
        position = self._cursor
        while position < len(self._entries) and self._can_pass(position):
            position += 1
        self._run_until(position)

    def _can_pass(self, position: int) -> bool:
        kind, number = self._entries[position]
        if kind == Entry.RELEASE:
            return number in self._finished
        if kind == Entry.REDUCE_SCATTER:
            # The last one is likely to hold a tied weight, whose gradient may come in two parts.
            is_last = all(
                later != Entry.REDUCE_SCATTER for later, _ in self._entries[position + 1 :]
            )
            return not is_last and self._arrived.issuperset(self.buckets[number].trained)
        if (
            kind == Entry.ALL_GATHER
        ):  # the plan has room for it only at the next use, or at the start
            return position < min(self._uses.values())
        return kind not in (Entry.WAIT_ALL_GATHER, Entry.WAIT_OFFLOAD)

    def _perform(self, kind: str, number: int) -> None:
        bucket, offload = self.buckets[number], self.offload if self._trains else None
        match kind:
            case Entry.ALL_GATHER:
                bucket.start_all_gather()
            case Entry.WAIT_ALL_GATHER:
                bucket.is_pinned |= number in self._outside
                bucket.wait_all_gather()
            case Entry.RELEASE:
                bucket.release()
            case Entry.REDUCE_SCATTER:
                self._reduced.update(w for w in bucket.trained if w.gradient is not None)
                bucket.start_reduce_scatter()
            case Entry.WAIT_REDUCE_SCATTER:
                self._new += bucket.wait_reduce_scatter(discards=self._discards)
            case Entry.OFFLOAD if offload:
                offload.start_offload(bucket)
            case Entry.WAIT_OFFLOAD if offload:
                offload.wait_offload(bucket)
            case Entry.RELOAD if offload and not self.accumulates:
                offload.start_reload(bucket)
