"""Hands a graph's gradients to autograd while its backward is still running.

DDP and DeepSpeed start to communicate from hooks on the weights' gradients. To autograd a graph is
one node, so those hooks would all run after its last kernel. Instead the inputs are split into
buckets, and each bucket passes through an identity node. The graph's own node only starts the
backward program. Each bucket node then advances it until that bucket's gradients are ready, and
autograd calls their hooks before it runs the next bucket node.

The buckets follow from the order of the inputs alone. DeepSpeed fills its own buckets in the order
of the hooks, which must therefore be the same on ranks that have compiled different programs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _DisableAutocast
from torch.nn.parallel import DistributedDataParallel

from hotpass import _core
from hotpass._runtime import backward_pass
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.eager_rerun import refuse_second_derivative
from hotpass._runtime.executable import Executable, Gradients
from hotpass._runtime.saved_objects import SavedContext
from hotpass._support.ranks import has_process_group

_MAX_BUCKETS = 32  # a bucket node takes the host about as long as ten kernels do
_MIN_BUCKET_BYTES = 8 << 20


class GradientBuckets:
    """The buckets of one graph. It has none unless the process is one of several ranks."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._buckets = _bucket_inputs(inputs)

    def adapt(self, executable: Executable) -> Compiled:
        if not executable.trains:
            self._buckets = []
        return _Resumable(executable) if self._buckets else executable

    def around(self, function: Callable[..., Any], only_reads_inputs: bool) -> Callable[..., Any]:
        """Puts bucket nodes in front of `function`, which runs what `adapt` returned.

        A graph that writes into an input or returns a view of one needs the input itself.
        """
        return (
            _with_bucket_nodes(function, self._buckets)
            if self._buckets and only_reads_inputs
            else function
        )


def _bucket_inputs(inputs: Sequence[Any]) -> list[list[int]]:
    """The positions of the inputs in each bucket, or nothing if buckets would gain nothing.

    Inputs come in the order of their first use, so the first bucket is the last to be ready.
    """
    if not has_process_group():
        return []
    wanted = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.requires_grad}
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in wanted.values()):
        return []
    if len({x.device for x in wanted.values()}) > 1:
        return []  # autograd has a thread for each device, so their nodes would run in any order
    weights = {i: x.nbytes for i, x in wanted.items() if isinstance(x, torch.nn.Parameter)}
    least = _MIN_BUCKET_BYTES
    if ddp := DistributedDataParallel._get_active_ddp_module():
        least = min(least, ddp.bucket_bytes_cap)
    limit = max(least, sum(weights.values()) // _MAX_BUCKETS)
    buckets, filled = [[i for i in wanted if i not in weights]], 0
    for position, size in weights.items():
        if filled >= limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(position)
        filled += size
    return buckets if len(buckets) > 1 else []


class _Calling(threading.local):
    context = 0  # of the call that is about to reach `_Resumable.forward`


_calling = _Calling()


def _with_bucket_nodes(
    function: Callable[..., Any], buckets: list[list[int]]
) -> Callable[..., Any]:
    """Calls a graph that runs through `_Resumable`, with its inputs behind bucket nodes."""
    numbers = {position: number for number, bucket in enumerate(buckets) for position in bucket}
    result_buckets = tuple(numbers.get(position, -1) for position in range(max(numbers) + 1))

    def call(*args: Any) -> Any:
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is not None and not ddp.require_backward_grad_sync:
            return function(*args)  # under `no_sync` there is nothing to overlap
        inputs, context = list(args), SavedContext()
        backward = context.value = _Backward(buckets, result_buckets)
        for number, bucket in enumerate(buckets):  # autograd runs the newest node first
            passed = _BucketNode.apply(backward, number, *(args[i] for i in bucket))
            for position, alias in zip(bucket, passed, strict=True):
                inputs[position] = alias
        _calling.context = context
        try:
            return function(*inputs)
        finally:
            _calling.context = 0

    return call


class _Resumable:
    """A compiled graph that leaves its backward to the bucket nodes, if it has any."""

    accumulates = True  # behind bucket nodes its inputs are no leaves, so nothing is `existing`

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self.saved_tensors = executable.saved_tensors
        self.saved_sizes = executable.saved_sizes + 1

    def forward(self, args: list[Any]) -> list[Any]:
        context, _calling.context = _calling.context, 0
        return [*self._executable.forward(args), context]

    def backward(self, args: list[Any], existing: Gradients | None = None) -> list[Any]:
        context = args.pop(self.saved_sizes - 1)
        runner = self._executable.choose_backward(args, existing)
        if not isinstance(context, SavedContext):
            return runner.run(args)
        context.value.start(runner, args)
        return [None] * runner.result_count


class _Backward:
    """The backward of one call, between the graph's node and the last of its bucket nodes."""

    def __init__(self, buckets: list[list[int]], result_buckets: tuple[int, ...]) -> None:
        self._buckets = buckets
        self._result_buckets = result_buckets
        self._run: _core.Run | None = None
        self._ready: dict[int, int] = {}

    def start(self, runner: _core.Runner, args: list[Any]) -> None:
        stops = runner.stops((), self._result_buckets)
        self._ready = {bucket: action for action, _, ready, _ in stops for bucket in ready}
        self._run = runner.start(args, late=(), pauses=[action for action, *_ in stops])
        # `autograd.grad` skips the nodes that it does not need, but no side effect may be lost.
        torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def gradients(self, bucket: int) -> list[Any] | None:
        if self._run is None:
            return None
        with torch.no_grad(), _DisableAutocast():
            self._run.advance(self._ready[bucket])
            gradients = self._run.take(self._buckets[bucket])
        if bucket == 0:
            self._finish()
        return gradients

    @torch.compiler.disable
    def _finish(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            with torch.no_grad(), _DisableAutocast():
                run.finish()


class _BucketNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: _Backward, bucket: int, *inputs: torch.Tensor) -> Any:
        ctx.paused, ctx.bucket, ctx.takes_none = backward, bucket, True
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in inputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        results = _with_given(ctx.paused.gradients(ctx.bucket), given)
        backward_pass.order_accumulators(ctx)
        missing = {k + 2 for k, x in enumerate(results) if x is None}
        backward_pass.skip_unreached(ctx, backward_pass.edges_of(ctx, missing))
        return (None, None, *results)


def _with_given(gradients: list[Any] | None, given: Sequence[Any]) -> Sequence[Any]:
    """Gradients are given only in derivatives of higher order, which run in eager."""
    if gradients is None:
        return given
    if torch.is_grad_enabled():
        gradients = refuse_second_derivative(gradients)
    pairs = zip(gradients, given, strict=True)
    return [a if b is None else b if a is None else a + b for a, b in pairs]
