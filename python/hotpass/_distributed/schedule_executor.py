"""Takes one rank through the schedule, in lockstep with the others whatever code it runs.

Compiled and eager code only say which weights they need and which gradients they have. To meet a
need, the executor runs every entry up to the one that provides it, so all ranks start the same
collectives in the same order. The end of a pass runs the rest.

A rank may need weights that the pass has already released, or get a gradient that it has already
reduced. The ranks vote at the end of each pass, and make up for that together.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from hotpass import _core
from hotpass._distributed.buckets import Bucket
from hotpass._distributed.entries import Entry, Phase, is_in_backward, unobserved
from hotpass._distributed.gradients import Gradients, has_hooks
from hotpass._distributed.lockstep import Move, vote_on_move
from hotpass._distributed.mesh import Mesh
from hotpass._distributed.offload import Offload
from hotpass._distributed.planning import Candidate, Planner
from hotpass._distributed.weights import Weight
from hotpass._runtime.overlaps import storage_of


class ScheduleExecutor:
    def __init__(self, weights: Sequence[Weight], planner: Planner, mesh: Mesh) -> None:
        self.weights, self.planner, self.mesh = weights, planner, mesh
        self.zero_stage = planner.options.zero_stage
        self.offload = Offload(mesh.device) if planner.options.offload else None
        self.gradients = Gradients()
        self.by_storage = {storage_of(weight.rows): weight for weight in weights}
        self.schedule: _core.Schedule | None = None
        self.buckets: list[Bucket] = []
        self.phase = Phase.IDLE
        self.accumulates = False  # inside `no_sync`
        self.is_current = False  # whether the unsharded weights may serve another forward
        self.has_deferred = False  # whether the last backward has left its gradients unreduced
        self.in_lockstep = False  # whether the ranks vote before each move

        self._planned_for: tuple[bool, ...] = ()  # which weights were trained
        self._is_provisional = False  # planned without a graph that has a backward
        self.trains = False  # whether the last forward had gradients enabled
        self._has_hooks = False  # whether any rank had a hook on a shard at that forward
        self._is_first_step = True  # of this schedule, which shows if the model has collectives
        self._has_collectives = False
        self._entries: Sequence[tuple[str, int]] = ()
        self._waits: dict[int, int] = {}  # the position of each bucket's wait for its all-gather
        self._cursor = 0
        self._finished: set[int] = set()  # buckets that compiled code is done with
        self._arrived: set[Weight] = set()  # whose gradients have, in this round
        self._reduced: set[Weight] = set()  # for which this rank has sent a gradient
        self._outside: set[int] = set()  # buckets that are used outside the graph that was planned
        self._held_for_node: list[int] = []
        self._discards = False

    # --- Passes ---

    def begin_forward(self) -> None:
        self._close_pass()
        trained = tuple(weight.shard.requires_grad for weight in self.weights)
        self.trains = torch.is_grad_enabled()
        is_current = self.is_current and self.zero_stage < 3
        # What is frozen does not matter to a forward without gradients, which may come between
        # another forward and its backward.
        is_stale = self.trains and (trained != self._planned_for or self._is_provisional)
        is_stale, has_changed, self._has_hooks, self._has_collectives = self._any(
            is_stale or self.schedule is None,
            not is_current or any(weight.may_be_written for weight in self.weights),
            self.zero_stage == 1 and any(map(has_hooks, self.weights)),
            self._has_collectives,
        )
        if is_stale:
            self._forget_schedule(trained)
        self.is_current = not (is_stale or has_changed)
        self.in_lockstep = self._is_first_step or self._has_collectives
        self.phase = Phase.FORWARD
        if not self.is_current:
            self._drop_all()
        self._begin([] if self.is_current or self.schedule is None else self.schedule.forward)

    def _forget_schedule(self, trained: tuple[bool, ...]) -> None:
        self.reduce_deferred()  # while the buckets still say what was trained
        self._reload_state()
        self._drop_all()
        self.schedule, self._planned_for, self._is_first_step = None, trained, True

    def plan(self, candidate: Candidate | None) -> None:
        """Comes before a forward's first collective, unless there is a schedule."""
        if self.in_lockstep:  # which brings along the ranks that are at a collective
            with unobserved():
                vote_on_move(self.mesh.vote, 0, False, None)
        self._plan(candidate)

    def _plan(self, candidate: Candidate | None) -> None:
        try:
            with unobserved():
                schedule = self.planner.agree(candidate, trains=self.trains)
        except BaseException:
            self.phase = Phase.IDLE
            raise
        self.buckets, self._outside = [], set()
        for number, units in enumerate(schedule.buckets):
            weights = [weight for unit in units for weight in self.planner.units[unit]]
            self.buckets.append(Bucket(weights, is_resident=self.zero_stage < 3))
            for weight in weights:
                weight.bucket = number
        if self.offload is not None:
            self.offload.buckets = [
                self.buckets[k] for e, k in schedule.forward if e == Entry.OFFLOAD
            ]
        self.schedule, self._is_provisional = schedule, not self.trains
        self._begin(schedule.forward)

    def end_forward(self) -> None:
        if self.schedule is None:
            self.plan(None)
        self._finish_pass()
        self._is_first_step &= self.trains
        if self.zero_stage == 3 and not self.trains:
            self._drop_all()
        if self.zero_stage < 3 and not self.is_current:
            self.is_current = True
            with unobserved():
                for weight in self.weights:
                    weight.watch_for_writes()

    def begin_backward(self) -> None:
        self._close_pass()
        trained = tuple(weight.shard.requires_grad for weight in self.weights)
        if self.schedule is None or trained != self._planned_for:
            self._forget_schedule(trained)
            self.phase = Phase.FORWARD
            self.plan(None)
            self._finish_pass()
            self._is_provisional = True
        assert self.schedule is not None
        self.has_deferred = self.zero_stage == 1 and self.accumulates and not self._has_hooks
        if self.has_deferred and any(map(has_hooks, self.weights)):
            raise RuntimeError(
                "At ZeRO stage 1 inside no_sync(), register hooks on shards before the forward."
            )
        self.phase = Phase.BACKWARD
        self.is_current &= self.accumulates  # an optimizer in a CUDA graph leaves no sign
        self._reclaim_gradients()
        self._begin([] if self.has_deferred else self.schedule.backward)

    def end_backward(self) -> None:
        self.hold_for_node([])
        if self.phase is Phase.BACKWARD:
            self._finish_backward()

    def _finish_backward(self) -> None:
        self._finish_pass()
        self._is_first_step = False
        self.publish_gradients()
        if self.zero_stage == 3:
            self._drop_all()
        if not self.accumulates:
            self._reload_state()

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
        self._waits = {b: k for k, (kind, b) in enumerate(entries) if kind == Entry.WAIT_ALL_GATHER}
        self._finished, self._arrived = set(), set()
        self._run(self._furthest_position())

    def _finish_pass(self) -> None:
        while self.in_lockstep:
            move = self._move(None)
            if move.position is None and not move.has_collective:
                break
        while (result := self._vote(lacks_weights=False)) is None:
            self._repeat()
        self._reduce_now(*result)
        self.phase = Phase.IDLE

    def _vote(self, *, lacks_weights: bool) -> tuple[list[int], set[Weight]] | None:
        """Runs the rest of the pass. Gives None if any rank lacks weights. Otherwise gives the
        buckets with gradients still to reduce, and the weights that have had one anywhere."""
        self._run(len(self._entries))
        if self.phase is Phase.FORWARD:
            is_over = self.zero_stage < 3 or self.in_lockstep or not self._any(lacks_weights)[0]
            return ([], set()) if is_over else None
        return ([], set()) if self.has_deferred else self._vote_on_gradients(lacks_weights)

    def _vote_on_gradients(self, lacks_weights: bool) -> tuple[list[int], set[Weight]] | None:
        late = [any(w.gradient is not None for w in b.trained) for b in self.buckets]
        used = [w in self._reduced or w.gradient is not None for w in self.weights]
        again, *flags = self._any(lacks_weights, *late, *used)
        if again:
            return None
        return (
            [bucket for bucket, flag in enumerate(flags[: len(late)]) if flag],
            {weight for weight, flag in zip(self.weights, flags[len(late) :], strict=True) if flag},
        )

    def _any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank."""
        with unobserved():
            return list(map(bool, self.mesh.vote(flags)))

    def _repeat(self) -> None:
        assert self.schedule is not None
        self._begin(self.schedule.forward if self.phase is Phase.FORWARD else self.schedule.repeat)

    def _drop_all(self) -> None:
        for bucket in self.buckets:
            if not bucket.holds:
                bucket.drop()

    def _reload_state(self) -> None:
        if self.offload is not None:
            with unobserved():
                self.offload.reload_all()

    # --- Gradients outside the schedule ---

    def publish_gradients(self) -> None:
        with torch.no_grad():
            for weight in self.weights:
                weight.publish_gradient()

    def _reclaim_gradients(self) -> None:
        with torch.no_grad():
            for weight in self.weights:
                if weight.shard.requires_grad:
                    weight.reclaim_gradient()

    def reduce_deferred(self) -> None:
        """Does what a backward inside `no_sync` has left undone. Every rank must call this."""
        if self.has_deferred and self.phase is Phase.IDLE:
            self.has_deferred = False
            with torch.no_grad():
                for bucket in self.buckets:
                    for weight in bucket.trained:
                        weight.reclaim_gradient()
            self._reduce_pending()
            self.accumulate_held_back()

    def reduce(self, gradients: Mapping[Weight, torch.Tensor]) -> dict[Weight, torch.Tensor]:
        """The shards of the mean of each rank's `gradients`. No `.grad` changes."""
        for weight, gradient in gradients.items():
            weight.add_gradient(gradient)
        self.gradients.holds_all_back = True
        try:
            self._reduce_pending()
        finally:
            self.gradients.holds_all_back = False
        return self.gradients.take_held_back()

    def accumulate_held_back(self) -> None:
        """Autograd runs the shards' hooks on the way."""
        if held_back := self.gradients.take_held_back():
            torch.autograd.backward([w.shard for w in held_back], list(held_back.values()))

    def _reduce_pending(self) -> None:
        result = self._vote_on_gradients(lacks_weights=False)
        assert result is not None
        self._reduce_now(*result)

    def _reduce_now(self, buckets: list[int], used: set[Weight]) -> None:
        with unobserved():
            for bucket in buckets:
                self._perform(Entry.REDUCE_SCATTER, bucket)
                self._perform(Entry.WAIT_REDUCE_SCATTER, bucket)
            self.gradients.end_pass(used, discards=self._discards)
        self._reduced = set()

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
            for number in sorted(buckets, key=lambda number: self._waits.get(number, 0)):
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
            self._run_until(self._furthest_position())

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
        with unobserved():
            for weight, gradient in gradients:
                self._arrived.add(weight)
                if gradient is not None and weight.shard.requires_grad:
                    weight.add_gradient(gradient, must_own=self.has_deferred)
        self._run_until(self._furthest_position())

    def before_collective(self, *, is_the_models: bool = True) -> None:
        """Comes before a collective that is not in the schedule."""
        if self.phase is not Phase.IDLE:
            self._has_collectives |= is_the_models
            while self.in_lockstep and self._move(None, at_collective=True).position is not None:
                pass

    @contextlib.contextmanager
    def running_program(self, order: Callable[[], object]) -> Iterator[None]:
        """Leaves lockstep meanwhile, if every rank's program has the same `order`."""
        in_lockstep = self.in_lockstep
        if in_lockstep:
            states = tuple((b.is_present, b.is_pinned, b.holds) for b in self.buckets)
            program = hash((order(), states, len(self._finished), len(self._arrived)))
            self.in_lockstep = not self._move(self._cursor, program=program).is_unanimous
        try:
            yield
        finally:
            self.in_lockstep = in_lockstep

    # --- Entries ---

    def _provide(self, number: int) -> None:
        bucket = self.buckets[number]
        self._run_until(self._waits.get(number, -1) + 1)
        if bucket.is_present:
            return
        if self.phase is Phase.FORWARD and self.planner.in_layers.isdisjoint(bucket.weights):
            self._outside.add(number)  # a tied head after a graph break, say
        elif self.trains:
            warnings.warn(
                f"hotpass.shard needs {bucket.weights[0].name} again after releasing it, and so "
                "repeats the pass's collectives. A step is fastest if it has one forward and one "
                "backward, which use the layers in the order of the first step.",
                stacklevel=1,
            )
        if self.in_lockstep:
            beyond = len(self._entries) + 1
            while self._move(beyond).position != beyond:
                pass
        else:
            self._vote(lacks_weights=True)
            self._repeat()
        self._run_until(self._waits[number] + 1)

    def _run_until(self, position: int) -> None:
        while self.in_lockstep and self._cursor < position:
            self._move(position)
        self._run(position)

    def _move(
        self, need: int | None, *, at_collective: bool = False, program: int | None = None
    ) -> Move:
        """Takes one move in lockstep. A need beyond the last entry repeats the pass."""
        with unobserved():
            move = vote_on_move(self.mesh.vote, need, at_collective, program)
        if move.position is not None and self.schedule is None:
            self._plan(None)
        elif move.position is not None:
            self._run(min(move.position, len(self._entries)))
            if move.position > len(self._entries):
                self._repeat()
        return move

    def _run(self, position: int) -> None:
        if self._cursor < position:
            with unobserved():
                while self._cursor < position:
                    self._cursor += 1
                    self._perform(*self._entries[self._cursor - 1])

    def _furthest_position(self) -> int:
        """The first entry that waits for something that is still to come on this rank."""
        position = self._cursor
        while position < len(self._entries) and self._can_pass(position):
            position += 1
        return position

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
            return position < min(self._waits.values())
        return kind not in (Entry.WAIT_ALL_GATHER, Entry.WAIT_OFFLOAD)

    def _perform(self, kind: str, number: int) -> None:
        bucket, offload = self.buckets[number], self.offload if self.trains else None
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
                self.gradients.receive(bucket, discards=self._discards)
            case Entry.OFFLOAD if offload:
                offload.start_offload(bucket)
            case Entry.WAIT_OFFLOAD if offload:
                offload.wait_offload(bucket)
            case Entry.RELOAD if offload and not self.accumulates:
                offload.start_reload(bucket)
