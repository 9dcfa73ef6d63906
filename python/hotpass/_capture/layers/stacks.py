"""Follows Dynamo through a stack of layers, and spares it the ones that it has seen before.

The first layer is traced as usual and becomes a prototype. The next one that passes its layer
guards is traced too: if it gives the same graph from the inputs that the prototype predicts, the
prototype is confirmed. From then on a layer that passes the guards is not traced at all.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hotpass._capture import records
from hotpass._capture.layers import unused_arguments
from hotpass._capture.layers.calls import LayerCall, checkpointed_call, direct_call
from hotpass._capture.layers.prototype import Binding, LayerTrace, Prototype, active_traces
from hotpass._capture.layers.shared_state import SharedState
from hotpass._capture.layers.values import NotReusable

_MOST_PROTOTYPES = 8  # in one stack; with more, its layers are not worth comparing
_MOST_FOREIGN = 16  # the latest prototypes of other stacks that a layer is compared with
_NOTHING_SHARED = SharedState()


@dataclass
class _Stack:
    prototypes: list[Prototype] = field(default_factory=list)
    shared: SharedState = _NOTHING_SHARED


def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Takes the place of Dynamo's tracing of a module's call."""
    call = direct_call(tx, module, args, kwargs)
    if call is None:
        return original(module, tx, args, kwargs)
    args, kwargs = unused_arguments.hide(module, args, kwargs)
    call.arguments = [*args, *kwargs.values()]
    return _call_layer(call, functools.partial(original, module, tx, args, kwargs))


def call_checkpoint(original: Callable[..., Any], hop: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The same for a checkpoint of a layer, all of which becomes the layer graph."""
    run = functools.partial(original, hop, tx, args, kwargs)
    call = checkpointed_call(tx, args, kwargs)
    if call is None or any(call.module is trace.call.module for trace in active_traces(tx.output)):
        return run()  # if a layer checkpoints itself, that is a part of its graph already
    return _call_layer(call, run)


def step(original: Callable[..., Any], tx: Any) -> Any:
    """Takes the place of Dynamo's tracing of one instruction."""
    traces = active_traces(tx.output)
    for trace in traces:
        trace.references.note(tx)
    return traces[-1].floats.step(original, tx) if traces else original(tx)


def call_tensor_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    run, traces = functools.partial(original, tensor, tx, name), active_traces(tx.output)
    return (
        traces[-1].floats.call_method(name, tensor, args, kwargs, run)
        if traces
        else run(args, kwargs)
    )


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    run, traces = functools.partial(original, function, tx), active_traces(tx.output)
    return (
        traces[-1].floats.call_torch(function.value, args, kwargs, run)
        if traces
        else run(args, kwargs)
    )


def _call_layer(call: LayerCall, run: Callable[[], Any]) -> Any:
    stacks: dict[str, _Stack] = vars(call.tx.output).setdefault("hotpass_stacks", {})
    stack = stacks.setdefault(call.container.name, _Stack())
    tally = records.layer_tally(call.tx.output, type(call.module))

    candidates: list[tuple[Prototype, Binding]] = []
    reason = ""
    for prototype in (*stack.prototypes, *_foreign_prototypes(call, stack, stacks)):
        try:
            binding = prototype.bind(call, stack.shared)
        except NotReusable as difference:
            reason = str(difference) if prototype in stack.prototypes else reason
            continue
        if prototype.is_confirmed_for(binding):
            tally.count_reused()
            return prototype.reuse(call, binding)
        candidates.append((prototype, binding))
    if len(stack.prototypes) >= _MOST_PROTOTYPES and not candidates:
        tally.count_traced(reason)
        return run()

    known = len(stack.prototypes)
    result, obstacle = _trace(call, stack, candidates, run)
    if candidates:
        reason = "it gives another graph" if len(stack.prototypes) > known else ""
    tally.count_traced(obstacle or reason)
    tally.obstacle = obstacle or tally.obstacle
    return result


def _foreign_prototypes(call: LayerCall, own: _Stack, stacks: dict[str, _Stack]) -> list[Prototype]:
    """Those of the layer's class in other containers, such as the other half of a U-Net."""
    others = (p for stack in stacks.values() if stack is not own for p in stack.prototypes)
    return [p for p in others if type(p.trace.call.module) is type(call.module)][-_MOST_FOREIGN:]


def _trace(
    call: LayerCall,
    stack: _Stack,
    candidates: list[tuple[Prototype, Binding]],
    run: Callable[[], Any],
) -> tuple[Any, str]:
    """Has Dynamo trace the call. Returns its result, and what keeps it from being reused."""
    trace = LayerTrace(call, stack.shared)
    with trace.running(run):
        try:
            traced = Prototype(trace)
        except NotReusable as obstacle:
            stack.shared = stack.shared.extended(trace.foreign_writes)
            return trace.result, str(obstacle)
    for prototype, binding in candidates:
        if prototype.confirm(binding, traced):
            return prototype.replace(binding, trace), ""
    stack.prototypes.append(traced)
    return traced.replace(traced.binding, trace), ""
