"""A compiled graph as one node of torch's autograd graph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C import _autograd, _DisableAutocast, _functorch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from hotpass._runtime import backward_pass
from hotpass._runtime.accumulation import Accumulation
from hotpass._runtime.compiled import Compiled
from hotpass._runtime.eager_rerun import Rerun, refuse_second_derivative
from hotpass._runtime.executable import Executable, Gradients, Randomness
from hotpass._runtime.intermediates import OutputUses
from hotpass._runtime.recomputation import hooks_saved_tensors, must_save_as_eager
from hotpass._support.errors import CompileError, fall_back
from hotpass._support.lines import line_of_graph

_MAX_COPIED_BYTES = 1 << 20  # bytes that are copied at each call, in case it has to be repeated


@dataclass(frozen=True)
class View:
    """An output that is a view. It is made again from its base, so that autograd knows it is."""

    output: int
    base: int  # counts through the inputs and then the outputs
    requires_grad: bool
    is_base: bool = False  # the very same tensor

    def of(self, base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if self.is_base:
            return base
        base = base if self.requires_grad else base.detach()
        if like.numel() == base.numel() and like.is_contiguous() and base.is_contiguous():
            reshaped = base.view(like.shape)  # whose backward copies nothing
            if (reshaped.stride(), base.storage_offset()) == (like.stride(), like.storage_offset()):
                return reshaped
        return base.as_strided(like.shape, like.stride(), like.storage_offset())


@dataclass(frozen=True)
class Layout:
    """What autograd has to know about the inputs and outputs of a compiled graph."""

    outputs: int
    hidden: int  # how many of them, at the end, are only there as the bases of views
    differentiable: tuple[int, ...]  # the outputs that have a tangent
    views: tuple[View, ...]
    written: tuple[int, ...]  # the inputs that forward writes into
    mutated: tuple[int, ...]  # those of them whose version shows it
    unreached: tuple[int, ...]  # the inputs that require a gradient and get none
    rereads: bool  # whether the outputs depend on what a written input held before
    writes_in_backward: bool  # a rerun would write into its copies of the inputs


@dataclass(frozen=True)
class CompiledGraph:
    """Runs a compiled graph. `eager` computes the same, for the gradients that the core cannot."""

    executable: Compiled
    layout: Layout
    eager: GraphModule
    uses: OutputUses | None
    repeatable: bool  # whether `eager` can be made to give the values of a call that is over
    randomness: Randomness | None = None
    # For each pattern of absent tangents that has come up, whether its backward compiled.
    compiles: dict[tuple[bool, ...], bool] = field(default_factory=dict)
    has_wrappers: list[bool] = field(default_factory=list)  # what the first call has shown
    accumulation: Accumulation = field(default_factory=Accumulation)

    def run(self, *args: Any) -> Sequence[Any]:
        if forward_ad._current_level >= 0:  # the inputs may carry derivatives of their own
            return self.eager(*args)  # type: ignore[no-any-return]
        if hooks_saved_tensors() and must_save_as_eager(self.eager):
            return self.eager(*args)  # type: ignore[no-any-return]
        layout = self.layout
        if layout.mutated:
            torch.autograd.graph.increment_version([args[i] for i in layout.mutated])
        outputs = self._train(args) if layout.differentiable else self._infer(args)
        node = outputs[layout.differentiable[0]].grad_fn if layout.differentiable else None
        for view in layout.views:
            base = args[view.base] if view.base < len(args) else outputs[view.base - len(args)]
            outputs[view.output] = view.of(base, like=outputs[view.output])
        if node is not None and self.uses is not None:
            repeat = node.rerun and functools.partial(node.rerun.repeat, self.run_eagerly)
            self.uses.watch(node, outputs, repeat)
        return outputs[: layout.outputs - layout.hidden]

    def run_eagerly(self, *args: Any) -> list[Any]:
        """The outputs, with the hidden ones."""
        outputs = list(self.eager(*args))
        bases = {view.base - len(args): outputs[view.output]._base for view in self.layout.views}
        return [*outputs, *(bases[i] for i in range(len(outputs), self.layout.outputs))]

    def prepare_rerun(self, args: Sequence[Any]) -> Rerun | None:
        # Hooks on saved tensors are there to free memory, which holding the inputs would undo.
        if not self.repeatable or self.layout.writes_in_backward or hooks_saved_tensors():
            return None
        is_random_on_gpu = self.randomness is not None and max(self.randomness.devices) >= 0
        if is_random_on_gpu and torch.cuda.is_current_stream_capturing():
            return None  # each replay of a CUDA graph draws other numbers
        written = self.layout.written
        if self.layout.rereads:
            state = [args[i] for i in written]
            if (
                any(x.requires_grad for x in state)
                or sum(x.nbytes for x in state) > _MAX_COPIED_BYTES
            ):
                return None
            args = [x.clone() if i in written else x for i, x in enumerate(args)]
        return Rerun(args, written, self.randomness)

    def _infer(self, args: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), _DisableAutocast():
            return self.executable.forward(list(args))[: self.layout.outputs]

    def _train(self, args: Sequence[Any]) -> list[Any]:
        inputs = list(args)
        for i in self.layout.unreached:
            inputs[i] = inputs[i].detach()
        call = _Call(self)
        # Autograd takes a microsecond to link each weight, and a GPU can work meanwhile. But it
        # must see sharded weights as they are now, and unwraps what `torch.func` has left behind.
        if isinstance(self.executable, Executable) and not self._takes_wrappers(inputs):
            with torch.no_grad():
                call.start(inputs)
        with torch.enable_grad():  # the graph itself may be what turns gradients on
            return list(HotpassGraph.apply(call, *inputs))

    def _takes_wrappers(self, args: Sequence[Any]) -> bool:
        """Guards keep the answer the same for all calls."""
        if not self.has_wrappers:
            tensors = filter(torch.is_tensor, args)
            self.has_wrappers.append(any(map(_functorch.is_functorch_wrapped_tensor, tensors)))
        return self.has_wrappers[0]


class _Call:
    """The forward of one call, until its autograd node takes the results."""

    def __init__(self, graph: CompiledGraph) -> None:
        self.graph = graph
        self.results: list[Any] = []

    def start(self, args: Sequence[Any]) -> None:
        self.executable = self.graph.executable
        if isinstance(self.executable, Executable) and not hooks_saved_tensors():
            self.executable = self.executable.with_native_saves()
        self.rerun = self.graph.prepare_rerun(args)
        with _DisableAutocast():
            self.results = self.executable.forward(list(args))
        if self.rerun is not None:
            self.rerun.end()


class HotpassGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *args: Any) -> tuple[Any, ...]:
        if not call.results:
            call.start(args)
        graph, executable, results = call.graph, call.executable, call.results
        layout, ctx.rerun, ctx.intermediates = graph.layout, call.rerun, None
        sizes_start = layout.outputs + executable.saved_tensors
        ctx.save_for_backward(*results[layout.outputs : sizes_start])
        ctx.sizes, ctx.graph, ctx.executable = results[sizes_start:], graph, executable

        outputs = results[: layout.outputs]
        constant = (o for i, o in enumerate(outputs) if i not in layout.differentiable)
        ctx.mark_non_differentiable(*(o for o in constant if isinstance(o, torch.Tensor)))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # backward may be called from a function that is being compiled
    def backward(ctx: Any, *arrived: Any) -> tuple[Any, ...]:
        results, added = _differentiate(ctx, list(arrived))
        backward_pass.order_accumulators(ctx)
        ctx.absent_slots = [i for i in ctx.graph.layout.differentiable if arrived[i] is None]
        if ctx.absent_slots:
            missing = {k + 1 for k, x in enumerate(results) if x is None and k not in added}
            backward_pass.skip_unreached(ctx, backward_pass.edges_of(ctx, missing))
        return (None, *results)


def _differentiate(ctx: Any, gradients: list[Any]) -> tuple[list[Any], Gradients]:
    """The gradient of each input, or None. Also gives the `.grad`s that it has added to instead."""
    graph: CompiledGraph = ctx.graph
    results = ctx.intermediates and ctx.intermediates.backward(gradients)
    tangents = [gradients[i] for i in graph.layout.differentiable]
    args = [*ctx.sizes, *ctx.saved_tensors, *tangents]
    absent = tuple(t is None for t in tangents)
    creates_graph, rerun = torch.is_grad_enabled(), ctx.rerun
    if not _autograd._get_current_graph_task_keep_graph():
        ctx.rerun, ctx.sizes = None, ()
        ctx.maybe_clear_saved_tensors()  # so that the core frees each after its last use
        if ctx.intermediates:
            ctx.intermediates.repeat = None
    if results:
        return results, {}
    compiles = graph.compiles.get(absent)
    is_beyond_core = creates_graph or compiles is False or any(map(_is_batched, tangents))
    wants_eager = rerun is not None and is_beyond_core
    if wants_eager and (results := rerun.differentiate(graph.run_eagerly, gradients)):
        return results, {}
    if compiles:
        rerun = None  # it holds the inputs
    backward, existing = ctx.executable.backward, {}
    may_accumulate = getattr(graph.executable, "accumulates", False) and not creates_graph
    if may_accumulate and (existing := graph.accumulation.existing_gradients(ctx, args)):
        backward = functools.partial(backward, existing=existing)
    try:
        with torch.no_grad(), _DisableAutocast():
            results = backward(args)
    except CompileError as error:
        if not (results := rerun and rerun.differentiate(graph.run_eagerly, gradients)):
            raise
        fall_back(line_of_graph(graph.eager), error.__cause__ or error)
        graph.compiles[absent] = False
    else:
        graph.compiles[absent] = True
    return refuse_second_derivative(results) if creates_graph else results, existing


def _is_batched(tangent: torch.Tensor | None) -> bool:
    """Whether backward runs under `vmap`, as it does for a vectorized Jacobian."""
    return tangent is not None and (
        _functorch.is_legacy_batchedtensor(tangent) or _functorch.is_batchedtensor(tangent)
    )
