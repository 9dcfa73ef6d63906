"""Follows Dynamo through a stack of layers, and spares it the ones that it has seen before.

The first layer is traced as usual and becomes a prototype. The next one that passes its layer
guards is traced too: if it gives the same graph from the inputs that the prototype predicts, the
prototype is confirmed. From then on a layer that passes the guards is not traced at all.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.source import DictGetItemSource, NNModuleSource
from torch._dynamo.variables import UnspecializedNNModuleVariable
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._guards import Source
from torch.fx import Node

from hotpass._capture import records
from hotpass._capture.layers import tensor_hooks, unguarded_state
from hotpass._capture.layers.effects import Effects
from hotpass._capture.layers.layer_guards import (
    LayerGuards,
    MatchingLayersGuard,
    Snapshot,
    evaluate,
    snapshots_match,
)
from hotpass._capture.layers.outline import Span
from hotpass._capture.layers.replayed_effects import ReplayedEffects
from hotpass._capture.layers.values import (
    Arguments,
    NotReusable,
    place_in,
    put_together,
    take_apart,
)
from hotpass._compat.modes import Modes, backend_flags
from hotpass._compat.nodes import example
from hotpass._lowering.graph_tokens import same_tokens, tokens
from hotpass._lowering.layer_graph import LayerGraph, TensorSpec, is_plain, same_sizes

_MOST_PROTOTYPES = 8  # in one stack; with more, its layers are not worth comparing


@dataclass
class _Call:
    """A call of the module that lies under `key` in a container's `_modules`."""

    tx: Any
    module: torch.nn.Module
    source: Source
    container: Source
    key: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    checkpointed: bool

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def context(self) -> tuple[Any, ...]:
        """The state around the call that decides what it does."""
        modes = self.tx.symbolic_torch_function_state
        switches = modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled
        stack = list(map(id, modes.mode_stack))
        return Modes.current(), backend_flags(), switches, stack, self.checkpointed


@dataclass
class _Prototype:
    """A traced call, and how to make the same call on another module."""

    graph: LayerGraph
    key: str
    context: tuple[Any, ...]
    arguments: Arguments
    guards: LayerGuards
    snapshot: Snapshot
    operands: list[Node]  # the arguments' tensors and sizes, then the module's tensors
    specs: list[Any]
    inputs: list[
        int | Node
    ]  # each of the layer graph's: an operand, or a node that every call uses
    result: Any  # its tensors count through the arguments' operands, then the layer graph's outputs
    replayed: ReplayedEffects
    exported: list[int]  # the tensors that replayed calls keep, counted in the same way
    writes: int  # how many had been traced when the call began
    leaf_flags: set[Any]  # of the operands of this call, and of each that confirmed it
    shared: list[int] | None = None  # once confirmed, the operands that both traces had
    guard: MatchingLayersGuard | None = None

    def inputs_from(self, operands: list[Node]) -> list[Node]:
        return [operands[i] if isinstance(i, int) else i for i in self.inputs]


def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Takes the place of Dynamo's tracing of a module's call."""
    run = functools.partial(original, module, tx, args, kwargs)
    call = _as_layer_call(module, tx, args, kwargs, checkpointed=False)
    return run() if call is None else _call_layer(call, run)


def call_checkpoint(original: Callable[..., Any], hop: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The same for `checkpoint(module, ...)`, all of which becomes the layer graph."""
    run = functools.partial(original, hop, tx, args, kwargs)
    if not args or not isinstance(args[0], UnspecializedNNModuleVariable):
        return run()
    call = _as_layer_call(args[0].realize(), tx, args[1:], kwargs, checkpointed=True)
    return run() if call is None else _call_layer(call, run)


def _call_layer(call: _Call, run: Callable[[], Any]) -> Any:
    effects = Effects(call.tx.output)
    stacks: dict[str, list[_Prototype]] = vars(call.tx.output).setdefault("hotpass_stacks", {})
    prototypes = stacks.setdefault(call.container.name, [])

    candidates = []
    for prototype in prototypes:
        operands = _match(prototype, call, effects)
        if operands is None:
            continue
        if (
            prototype.shared is None
            or unguarded_state.leaf_flags(operands) not in prototype.leaf_flags
        ):
            candidates.append((prototype, operands))
        elif all(operands[i] is prototype.operands[i] for i in prototype.shared):
            _guard(prototype, call)
            replayed = _replay_effects(prototype, call, operands, effects)
            return _emit(prototype, call, operands, replayed, replayed.erase)
    if len(prototypes) >= _MOST_PROTOTYPES and not candidates:
        return run()

    span = Span(call.tx.output)
    result, traced = _trace(call, span, effects, run)
    if traced is None:
        return result
    for prototype, operands in candidates:
        if _agree(prototype, operands, traced):
            prototype.shared = [
                i for i, node in enumerate(operands) if node is prototype.operands[i]
            ]
            prototype.leaf_flags.add(unguarded_state.leaf_flags(operands))
            return _emit(prototype, call, operands, traced.replayed, span.erase)
    prototypes.append(traced)
    return _emit(traced, call, traced.operands, traced.replayed, span.erase)


def _trace(
    call: _Call, span: Span, effects: Effects, run: Callable[[], Any]
) -> tuple[Any, _Prototype | None]:
    """Has Dynamo trace the call, and makes a prototype of it if that can be done."""
    replayed = ReplayedEffects(call.tx.output, call.source, call.context)
    writes, before = replayed.first_write, (call.context(), effects.deferred())
    with contextlib.ExitStack() as at_end:
        at_end.callback(replayed.guard_own_constants)
        with replayed.recording(() if call.container.name in _uneven(call) else call.arguments):
            result = run()
        if not effects.are_visible(writes, call.arguments):  # then they were calls like any other
            at_end.close()
            replayed = ReplayedEffects(call.tx.output, call.source, call.context)
        if before != (call.context(), effects.deferred()) or _sees(writes, call, effects, replayed):
            records.note("layers", None, f"{type(call.module).__name__} changes Python state")
            return result, None
        try:
            return result, _record(call, span, result, writes, replayed)
        except NotReusable as reason:
            records.note("layers", None, f"{type(call.module).__name__}: {reason}")
            return result, None


def _sees(writes: int, call: _Call, effects: Effects, replayed: ReplayedEffects) -> bool:
    """Whether the layer's own code could see a write that came after the first `writes`."""
    return not replayed.are_sealed() or effects.are_visible(
        writes, call.arguments, replayed.objects
    )


def _replay_effects(
    prototype: _Prototype, call: _Call, operands: list[Node], effects: Effects
) -> ReplayedEffects:
    """Side effects cannot be undone. If they turn out otherwise, the frame is traced again."""
    if not prototype.replayed.objects:
        return prototype.replayed
    deferred = effects.deferred()
    with contextlib.suppress(Exception):  # tracing the layer in full will meet it again
        inputs = {node: node for node in prototype.inputs if isinstance(node, Node)}
        inputs.update(zip(prototype.operands, operands, strict=True))
        replayed = prototype.replayed.replay(call.tx, call.source, inputs)
        replayed.guard_own_constants()
        is_unseen = not _sees(prototype.writes, call, effects, replayed)
        if is_unseen and deferred == effects.deferred() and prototype.replayed.agree(replayed):
            return replayed
    _uneven(call).add(call.container.name)
    raise UnspecializeRestartAnalysis(restart_reason="the side effects of two layers differ")


def _uneven(call: _Call) -> set[str]:
    """The stacks whose replayed side effects have made this frame start again."""
    stacks: set[str] = vars(call.tx.speculation_log).setdefault("hotpass_uneven", set())
    return stacks


def _as_layer_call(
    module: Any, tx: Any, args: Any, kwargs: Any, *, checkpointed: bool
) -> _Call | None:
    """The call, if it is to one of several modules of one class that lie side by side."""
    place: Any = module.source
    while isinstance(place, NNModuleSource):
        place = place.base
    if (
        not isinstance(place, DictGetItemSource)
        or not isinstance(place.index, str)
        or getattr(place.base, "member", None) != "_modules"
        or not place.index[-1:].isdigit()
        or not module.value._modules  # a single operator is traced as fast as it is compared
        or not tx.output.is_root_tracer()
        or tensor_hooks.forbid_reuse(tx)
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return None
    layer: torch.nn.Module = module.value
    modules: Any = place.base
    siblings = _modules_at(tx, modules)
    if siblings.get(place.index) is not layer:
        return None
    if sum(type(sibling) is type(layer) for sibling in siblings.values()) < 2:
        return None
    return _Call(tx, layer, module.source, modules.base, place.index, args, kwargs, checkpointed)


def _modules_at(tx: Any, source: Source) -> Mapping[str, Any]:
    with contextlib.suppress(Exception):
        return dict(evaluate(tx, source))
    return {}


def _record(
    call: _Call, span: Span, result: Any, writes: int, replayed: ReplayedEffects
) -> _Prototype:
    arguments = Arguments.of(call.args, call.kwargs)
    nodes = arguments.nodes
    parts = take_apart(result, nodes)
    replayed.divide(nodes)
    exported = [place_in(nodes, node) for node in replayed.exported]
    span.close(leaving_out=replayed.outside)
    graph = span.outline(nodes[len(arguments.operands) :])
    try:
        guards = LayerGuards(call.module, call.source, list(call.tx.output.guards))
        snapshot = guards.read(call.module)
    except Exception as error:
        raise NotReusable(
            "it reads something that cannot be looked up in another module"
        ) from error
    operands = [*arguments.nodes, *_tensors(call, guards, snapshot)]
    inputs = [operands.index(node) if node in operands else node for node in span.inputs]
    return _Prototype(
        graph=graph,
        key=call.key,
        context=call.context(),
        arguments=arguments,
        guards=guards,
        snapshot=snapshot,
        operands=operands,
        specs=[TensorSpec.of(x) if is_plain(x) else x for x in map(example, operands)],
        inputs=inputs,
        result=parts,
        replayed=replayed,
        exported=exported,
        writes=writes,
        leaf_flags={unguarded_state.leaf_flags(operands)},
    )


def _match(prototype: _Prototype, call: _Call, effects: Effects) -> list[Node] | None:
    """The call's operands, if nothing tells it from the prototype's call."""
    arguments = Arguments.of(call.args, call.kwargs)
    if arguments.pattern != prototype.arguments.pattern or call.context() != prototype.context:
        return None
    try:
        snapshot = prototype.guards.read(call.module)
        if not (
            snapshots_match(snapshot, prototype.snapshot)
            and unguarded_state.agree(snapshot, prototype.snapshot)
        ):
            return None
    except Exception:  # it lacks something that was read
        return None
    modified = effects.modified()
    for ours, theirs in zip(snapshot.visited, prototype.snapshot.visited, strict=True):
        if ours is theirs:
            continue
        if id(ours) in modified or id(theirs) in modified:
            return None  # the snapshots are of what was there before the frame wrote to it
        if _is_known_elsewhere(ours, call):
            return None  # the layer could ask whether the two are one
    if _sees(prototype.writes, call, effects, prototype.replayed):
        return None
    operands = [*arguments.nodes, *_tensors(call, prototype.guards, snapshot)]
    return operands if all(map(_fits, prototype.specs, operands)) else None


def _is_known_elsewhere(part: object, call: _Call) -> bool:
    """Whether the frame has already met this part of the module by another way."""
    known = call.tx.output.side_effects
    source = known[part].source if part in known else None
    return source is not None and call.source.name not in source.name


def _tensors(call: _Call, guards: LayerGuards, snapshot: Snapshot) -> list[Node]:
    """Makes the module's tensors inputs of the graph, with Dynamo's usual guards."""
    found = guards.tensors_of(snapshot, call.source)
    return [VariableBuilder(call.tx, source)(tensor).as_proxy().node for tensor, source in found]


def _fits(spec: Any, node: Node) -> bool:
    value = example(node)
    if isinstance(spec, TensorSpec):
        return spec.describes(value)
    if isinstance(spec, torch.SymInt) and isinstance(value, torch.SymInt):
        return same_sizes([spec], [value])
    return spec is value


def _agree(prototype: _Prototype, operands: list[Node], second: _Prototype) -> bool:
    """Whether the prototype predicted what a second trace has found."""
    return (
        prototype.inputs_from(operands) == second.inputs_from(second.operands)
        and repr((prototype.result, prototype.exported)) == repr((second.result, second.exported))
        and same_tokens(tokens(prototype.graph.body), tokens(second.graph.body))
        and prototype.replayed.agree(second.replayed)
    )


def _guard(prototype: _Prototype, call: _Call) -> None:
    if prototype.guard is None:
        prototype.guard = MatchingLayersGuard(prototype.guards, call.container, prototype.key)
    if call.key not in prototype.guard.keys:
        prototype.guard.keys.append(call.key)


def _emit(
    prototype: _Prototype,
    call: _Call,
    operands: list[Node],
    replayed: ReplayedEffects,
    erase: Callable[[], None],
) -> Any:
    """Calls the layer graph in place of the nodes that `erase` removes. Returns the result."""
    output = call.tx.output
    inputs = [torch.fx.Proxy(n, output.current_tracer) for n in prototype.inputs_from(operands)]
    proxy = output.create_proxy("call_function", prototype.graph, tuple(inputs), {})
    outputs: Any = wrap_fx_proxy(call.tx, proxy)
    tensor_hooks.note_call(call.tx, proxy.node)
    tensors = [*Arguments.of(call.args, call.kwargs).operands, *outputs.items]
    replayed.hand_over([tensors[place] for place in prototype.exported])
    erase()
    return put_together(prototype.result, tensors)
