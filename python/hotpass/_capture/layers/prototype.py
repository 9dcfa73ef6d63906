"""A traced layer call, and the proof that another layer's call would be traced the same way."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch.fx import Node

from hotpass._capture.layers import tensor_hooks, unguarded_state, unused_arguments
from hotpass._capture.layers.calls import LayerCall
from hotpass._capture.layers.effects import Effects, Write
from hotpass._capture.layers.floats import VaryingFloats
from hotpass._capture.layers.layer_guards import LayerGuards, MatchingLayersGuard, Snapshot
from hotpass._capture.layers.outline import Span
from hotpass._capture.layers.references import References
from hotpass._capture.layers.replayed_effects import ReplayedEffects
from hotpass._capture.layers.shared_state import SharedState, Stores
from hotpass._capture.layers.values import (
    Arguments,
    NotReusable,
    place_in,
    put_together,
    take_apart,
)
from hotpass._compat.nodes import example
from hotpass._lowering.graph_tokens import same_tokens, tokens
from hotpass._lowering.layer_graph import TensorSpec, same_sizes, spec_of

_STATE_HAS_CHANGED = "Python state that it can see has changed since an earlier layer"


class Binding(NamedTuple):
    """What one call gives a prototype's layer graph."""

    arguments: Arguments
    operands: list[Node]  # the arguments' tensors and sizes, then the module's tensors
    floats: list[float]


@dataclass
class LayerTrace:
    """Dynamo's trace of one layer call, with all that is recorded on the side."""

    call: LayerCall
    shared: SharedState
    result: Any = None
    foreign_writes: list[Write] = field(default_factory=list)  # those that cannot be replayed

    def __post_init__(self) -> None:
        call, output = self.call, self.call.tx.output
        self.effects = Effects(output)
        self.first_write = len(self.effects.writes)
        self.modified_before = self.effects.modified()
        self.given = [*call.arguments, *self.shared.values(output)]
        self.span = Span(output)
        self.references = References(output)
        self.floats = VaryingFloats(call)
        self.stores = Stores(call, self.shared)
        self.replayed = ReplayedEffects(output, call.source, call.context)
        self._context = call.context(), self.effects.deferred()

    @contextlib.contextmanager
    def running(self, run: Callable[[], Any]) -> Iterator[None]:
        """Traces the call. The guards on constants that are each layer's own come at the end."""
        call, output, replayed = self.call, self.call.tx.output, self.replayed
        replays = call.container.name not in call.learned("uneven_effects")
        active = active_traces(output)
        try:
            with replayed.recording(call.arguments if replays else ()), self.stores.recording():
                active.append(self)
                try:
                    self.result = run()
                finally:
                    active.pop()
            if not any(replayed.wrote_to(w.variable) for w in self._writes(sealed=False)):
                replayed.guard_own_constants()  # they were calls like any other
                self.replayed = ReplayedEffects(output, call.source, call.context)
            yield
        finally:
            replayed.guard_own_constants()
            self.floats.guard(call)

    def collect_stores(self) -> None:
        """Raises unless all that the call has done, other than adding nodes, can be replayed."""
        if self._context != (self.call.context(), self.effects.deferred()):
            raise NotReusable("it registers a hook, logs, draws in Python or changes a mode")
        writes = self._writes(sealed=True)
        known = self.shared.covers
        self.foreign_writes = [w for w in writes if not (known(w) or self.stores.is_own(w))]
        is_replayed_twice = any(self.replayed.wrote_to(write.variable) for write in writes)
        if self.foreign_writes or is_replayed_twice or not self.replayed.are_sealed():
            raise NotReusable("it changes Python state that the next layer can see")
        self.stores.collect(writes)

    def _writes(self, *, sealed: bool) -> list[Write]:
        objects = self.replayed.objects if sealed else ()
        return self.effects.visible_writes(self.first_write, self.call.arguments, objects)


def active_traces(output: Any) -> list[LayerTrace]:
    """The layer calls that Dynamo is inside, outermost first."""
    traces: list[LayerTrace] = vars(output).setdefault("hotpass_layer_traces", [])
    return traces


class Prototype:
    """A layer graph, and how to reuse it. Making one may raise `NotReusable`."""

    def __init__(self, trace: LayerTrace) -> None:
        trace.collect_stores()
        call, span, replayed = trace.call, trace.span, trace.replayed
        self.trace, self._context = trace, call.context()
        arguments = Arguments.of(trace.given, opaque=trace.shared.variables())
        nodes = arguments.nodes
        values = variables.TupleVariable([trace.result, *trace.stores.values])
        sums = span.accumulations(nodes, trace.effects.reach([values]))
        # Its tensors count through the arguments' operands, then the layer graph's outputs.
        self._result = take_apart(values, nodes, arguments)
        if Arguments.of(trace.given, opaque=trace.shared.variables()).pattern != arguments.pattern:
            raise NotReusable("it returns or keeps an integer that it is given")
        replayed.divide(nodes)
        self._exported = [place_in(nodes, node) for node in replayed.exported]
        # In-place sums into arguments stay in the outer graph, after the call.
        self._sums = [
            (n.op, n.target, [place_in(nodes, x) for x in n.all_input_nodes]) for n in sums
        ]
        span.close(leaving_out=replayed.outside)
        outputs = nodes[len(arguments.operands) :]
        span.check(outputs)
        trace.floats.pin_unless_in(span.floats())
        try:
            self._guards = LayerGuards(
                call.module, call.source, call.tx.output, trace.floats.sources
            )
            self._snapshot = self._guards.snapshot(call.module)
        except Exception as error:
            raise NotReusable("it reads something that other layers may not have") from error
        trace.references.close(trace.given, trace.modified_before.values())
        self.graph = span.outline(outputs, trace.floats.constants)
        operands = self._operands(call, arguments, self._snapshot)
        self.binding = Binding(arguments, operands, trace.floats.constants)
        self._specs = [spec_of(example(node)) or example(node) for node in operands]
        # Each input of the layer graph: an operand, or a node that every call uses.
        self._inputs = [operands.index(node) if node in operands else node for node in span.inputs]
        self._leaf_flags = {unguarded_state.leaf_flags(operands)}
        self._common: list[int] | None = None  # once confirmed, the operands that both traces had
        self._guard: MatchingLayersGuard | None = None

    def bind(self, call: LayerCall, shared: SharedState) -> Binding:
        """Raises `NotReusable` if anything tells `call` from the traced one."""
        trace = self.trace
        unused_arguments.reveal(call.arguments, trace.call.arguments)
        given = [*call.arguments, *shared.values(call.tx.output)]
        arguments = Arguments.of(given, opaque=shared.variables())
        if shared is not trace.shared:
            raise NotReusable(_STATE_HAS_CHANGED)
        if call.context() != self._context:
            raise NotReusable("it is called in another way, or under other modes")
        if arguments.pattern != self.binding.arguments.pattern:
            raise NotReusable("its arguments differ in something other than tensors")
        if not all(map(self._fits, self._specs, arguments.nodes)):
            raise NotReusable("its inputs differ in shape, layout or need of a gradient")
        if any(isinstance(node, Node) and node._erased for node in self._inputs):
            raise NotReusable("the traced layer used a tensor that is now inside another")
        snapshot = self._guards.compare(call.module, self._snapshot)
        if self._sees_writes(call, trace.replayed):
            raise NotReusable(_STATE_HAS_CHANGED)
        if not unguarded_state.agree(snapshot, self._snapshot):
            raise NotReusable("it differs in which attributes it has, or in which parts are tied")
        self._check_identities(call, snapshot)
        floats = trace.floats.inputs_for(call.module)
        if floats is None:
            raise NotReusable("one of its floats takes it down another branch")
        operands = self._operands(call, arguments, snapshot)
        fits = all(map(self._fits, self._specs, operands))
        if not fits or _repeats(operands) != _repeats(self.binding.operands):
            raise NotReusable("its weights differ in shape, type or need of a gradient")
        return Binding(arguments, operands, floats)

    def is_confirmed_for(self, binding: Binding) -> bool:
        own = self.binding.operands
        return (
            self._common is not None
            and unguarded_state.leaf_flags(binding.operands) in self._leaf_flags
            and all(binding.operands[i] is own[i] for i in self._common)
        )

    def confirm(self, binding: Binding, second: "Prototype") -> bool:
        """Whether it predicted what a second trace has found. If so, it is trusted from now on."""
        if not (
            self._inputs_from(binding) == second._inputs_from(second.binding)
            and repr((binding.floats, self._result, self._exported, self._sums))
            == repr((second.binding.floats, second._result, second._exported, second._sums))
            and same_tokens(tokens(self.graph.body), tokens(second.graph.body))
            and self.trace.replayed.agree(second.trace.replayed)
            and second.trace.stores.same_as(self.trace.stores)
        ):
            return False
        own = self.binding.operands
        common = [i for i, node in enumerate(binding.operands) if node is own[i]]
        self._common = common if self._common is None else [i for i in self._common if i in common]
        self._leaf_flags.add(unguarded_state.leaf_flags(binding.operands))
        return True

    def replace(self, binding: Binding, traced: LayerTrace) -> Any:
        """Calls the layer graph in place of the nodes of a trace. Returns the call's result."""
        traced.stores.take_back()
        return self._emit(traced.call, binding, traced.replayed, traced.span.erase)

    def reuse(self, call: LayerCall, binding: Binding) -> Any:
        """Calls the layer graph for a layer that is not traced. Returns the call's result."""
        if self._guard is None:
            self._guard = MatchingLayersGuard(self._guards, self.trace.call.source)
        self._guard.add(call.tx.output, call.source)
        for outer in active_traces(call.tx.output):
            outer.references.absorb(self.trace.references)
        self.trace.floats.guard(call)
        replayed = self._replay_effects(call, binding)
        return self._emit(call, binding, replayed, replayed.erase)

    def _emit(
        self,
        call: LayerCall,
        binding: Binding,
        replayed: ReplayedEffects,
        erase: Callable[[], None],
    ) -> Any:
        output = call.tx.output
        inputs = [torch.fx.Proxy(n, output.current_tracer) for n in self._inputs_from(binding)]
        proxy = output.create_proxy("call_function", self.graph, (*inputs, *binding.floats), {})
        outputs: Any = wrap_fx_proxy(call.tx, proxy)
        tensor_hooks.note_call(call.tx, proxy.node)
        tensors = [*binding.arguments.operands, *outputs.items]
        replayed.hand_over([tensors[place] for place in self._exported])
        erase()
        for op, target, places in self._sums:
            operands = tuple(tensors[place].as_proxy() for place in places)
            wrap_fx_proxy(call.tx, output.create_proxy(op, target, operands, {}))
        result, *stored = put_together(self._result, tensors).items
        self.trace.stores.replay(call, stored)
        return result

    def _replay_effects(self, call: LayerCall, binding: Binding) -> ReplayedEffects:
        """Side effects cannot be undone. If they turn out otherwise, the frame is traced again."""
        recorded, effects = self.trace.replayed, self.trace.effects
        if not recorded.objects:
            return recorded
        deferred = effects.deferred()
        with contextlib.suppress(Exception):  # tracing the layer in full will meet it again
            inputs = {node: node for node in self._inputs if isinstance(node, Node)}
            inputs.update(zip(self.binding.operands, binding.operands, strict=True))
            replayed = recorded.replay(call.tx, call.source, inputs)
            replayed.guard_own_constants()
            writes_shared = any(map(replayed.wrote_to, self.trace.shared.variables()))
            is_unseen = not (writes_shared or self._sees_writes(call, replayed))
            if is_unseen and deferred == effects.deferred() and recorded.agree(replayed):
                return replayed
        call.learned("uneven_effects").add(call.container.name)
        raise UnspecializeRestartAnalysis(restart_reason="the side effects of two layers differ")

    def _sees_writes(self, call: LayerCall, replayed: ReplayedEffects) -> bool:
        """Whether the layer's own code could see a write made since the traced call began."""
        trace = self.trace

        def is_hidden(write: Write) -> bool:
            owner = trace.effects.owned.get(id(write.variable))
            return (
                trace.shared.covers(write)
                or any(write.variable is own for own in trace.stores.own)
                or (owner is not None and not trace.references.include(owner))
            )

        writes = trace.effects.visible_writes(trace.first_write, call.arguments, replayed.objects)
        return not (replayed.are_sealed() and all(map(is_hidden, writes)))

    def _check_identities(self, call: LayerCall, snapshot: Snapshot) -> None:
        trace, traced = self.trace, self._snapshot.visited
        modified, written = trace.effects.modified(), call.tx.output.side_effects
        own = {id(variable) for variable in trace.stores.own}
        for ours, theirs in zip(traced, snapshot.visited, strict=True):
            if ours is theirs:
                if ours in written and id(written[ours]) in own:
                    raise NotReusable("it writes to a part that the layers share")
            elif id(ours) in trace.modified_before or id(theirs) in modified:
                # A snapshot shows what was there before the frame began.
                raise NotReusable("the code around it sets its attributes")
        if trace.references.tell_apart(traced, snapshot.visited):
            raise NotReusable("its code has another reference to one of the layers")

    def _operands(self, call: LayerCall, arguments: Arguments, snapshot: Snapshot) -> list[Node]:
        """Makes the module's tensors inputs of the graph, with Dynamo's usual guards."""
        found = self._guards.tensors_of(snapshot)
        own = [
            VariableBuilder(call.tx, call.own(source, self.trace.call))(tensor).as_proxy().node
            for tensor, source in found
        ]
        return [*arguments.nodes, *own]

    def _inputs_from(self, binding: Binding) -> list[Node]:
        return [binding.operands[i] if isinstance(i, int) else i for i in self._inputs]

    def _fits(self, spec: Any, node: Node) -> bool:
        value = example(node)
        if isinstance(spec, TensorSpec):
            return spec.describes(value) and self.graph.can_take(value)
        if isinstance(spec, torch.SymInt) and isinstance(value, torch.SymInt):
            return same_sizes([spec], [value])
        return spec is value


def _repeats(operands: list[Node]) -> list[int]:
    """Which operands are one tensor."""
    first: dict[Node, int] = {}
    return [first.setdefault(node, index) for index, node in enumerate(operands)]
