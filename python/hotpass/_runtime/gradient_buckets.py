"""Hands a graph's gradients to autograd while its backward is still running.

DDP and DeepSpeed start to communicate from hooks on the weights' gradients. To autograd a graph is
one node, so those hooks would all run after its last kernel. Instead each group of inputs passes
through an identity node, a relay. The graph's node only starts backward. Each relay then runs it
until its own gradients are ready, and autograd calls their hooks before the next relay.

The groups follow from the order of the inputs alone. DeepSpeed fills its buckets in the order of
the hooks, which must therefore be the same on ranks that have compiled different programs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _DisableAutocast
from torch.nn.parallel import DistributedDataParallel

from hotpass import _core
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.eager_rerun import refuse_second_derivative
from hotpass._runtime.executable import Executable
from hotpass._runtime.saved_objects import Ticket

_MOST_GROUPS = 32  # a relay takes the host about as long as ten kernels do
_LEAST_GROUP_BYTES = 8 << 20


class Relays:
    """The relays of one graph. It has none unless the process is one of several ranks."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._groups = _group_inputs(inputs)

    def adapt(self, executable: Executable) -> Compiled:
        if not executable.trains:
            self._groups = []
        return _Resumable(executable) if self._groups else executable

    def around(self, function: Callable[..., Any], only_reads_inputs: bool) -> Callable[..., Any]:
        """`function` runs what `adapt` gave. A write or a view would not get through a relay."""
        return (
            _with_relays(function, self._groups) if self._groups and only_reads_inputs else function
        )


def _group_inputs(inputs: Sequence[Any]) -> list[list[int]]:
    """The positions of the inputs that share a relay, or nothing if relays would gain nothing.

    Inputs come in the order of their first use, so the first group is the last to be ready.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return []
    wanted = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.requires_grad}
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in wanted.values()):
        return []
    weights = {i: x.nbytes for i, x in wanted.items() if isinstance(x, torch.nn.Parameter)}
    least = _LEAST_GROUP_BYTES
    if ddp := DistributedDataParallel._get_active_ddp_module():
        least = min(least, ddp.bucket_bytes_cap)
    limit = max(least, sum(weights.values()) // _MOST_GROUPS)
    groups, filled = [[i for i in wanted if i not in weights]], 0
    for position, size in weights.items():
        if filled >= limit:
            groups.append([])
            filled = 0
        groups[-1].append(position)
        filled += size
    return groups if len(groups) > 1 else []


class _Calling(threading.local):
    ticket = 0  # of the call that is about to reach `_Resumable.forward`


_calling = _Calling()


def _with_relays(function: Callable[..., Any], groups: list[list[int]]) -> Callable[..., Any]:
    """Calls a graph that runs through `_Resumable`, with its inputs behind relays."""
    numbers = {position: number for number, group in enumerate(groups) for position in group}
    result_groups = tuple(numbers.get(position, -1) for position in range(max(numbers) + 1))

    def call(*args: Any) -> Any:
        inputs, ticket = list(args), Ticket()
        backward = ticket.holds = _Backward(groups, result_groups)
        for number, group in enumerate(groups):  # autograd runs the newest node first
            passed = _Relay.apply(backward, number, *(args[i] for i in group))
            for position, alias in zip(group, passed, strict=True):
                inputs[position] = alias
        _calling.ticket = ticket
        try:
            return function(*inputs)
        finally:
            _calling.ticket = 0

    return call


class _Resumable:
    """A compiled graph whose backward is left to the relays, if its inputs came through them."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self.saved_tensors = executable.saved_tensors
        self.saved_sizes = executable.saved_sizes + 1

    def forward(self, args: list[Any]) -> list[Any]:
        ticket, _calling.ticket = _calling.ticket, 0
        return [*self._executable.forward(args), ticket]

    def backward(self, args: list[Any]) -> list[Any]:
        ticket = args.pop(self.saved_sizes - 1)
        runner = self._executable.choose_backward(args)
        if not isinstance(ticket, Ticket):
            return runner.run(args)
        ticket.holds.start(runner, args)
        return [None] * runner.result_count


class _Backward:
    """The backward of one call, between the graph's node and the last of its relays."""

    def __init__(self, groups: list[list[int]], result_groups: tuple[int, ...]) -> None:
        self._groups = groups
        self._result_groups = result_groups
        self._run: _core.Run | None = None
        self._ready: dict[int, int] = {}

    def start(self, runner: _core.Runner, args: list[Any]) -> None:
        stops = runner.stops((), self._result_groups)
        self._ready = {group: action for action, _, ready, _ in stops for group in ready}
        self._run = runner.start(args, late=())
        # `autograd.grad` skips the relays that it has no use for, but no side effect may be lost.
        torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def gradients(self, group: int) -> list[Any] | None:
        if self._run is None:
            return None
        with torch.no_grad(), _DisableAutocast():
            self._run.advance(self._ready[group])
            gradients = self._run.take(self._groups[group])
        if group == 0:
            self._finish()
        return gradients

    @torch.compiler.disable
    def _finish(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            with torch.no_grad(), _DisableAutocast():
                run.finish()


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, group: int, *inputs: torch.Tensor) -> Any:
        ctx.paused, ctx.group = backward, group
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in inputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        # Gradients are given only in derivatives of higher order, which run in eager.
        gradients = ctx.paused.gradients(ctx.group)
        if gradients is None:
            return (None, None, *given)
        if torch.is_grad_enabled():
            gradients = refuse_second_derivative(gradients)
        pairs = zip(gradients, given, strict=True)
        return (None, None, *(a if b is None else b if a is None else a + b for a, b in pairs))
