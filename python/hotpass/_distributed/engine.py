"""Wraps each call of autograd's engine, once a model is sharded.

The autograd graph ends at the unsharded weights, and has no edge to the shards. So where the user
names shards, in `backward(inputs=...)` or `autograd.grad`, the engine is given their weights too.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.autograd.graph import get_gradient_edge

from hotpass._distributed.sharding import Sharding, live_shardings
from hotpass._distributed.watchers import CollectiveWatcher
from hotpass._distributed.weights import Weight

Named = dict[Sharding, dict[int, Weight]]  # by their shards' positions among the inputs


@torch.compiler.disable
def run_backward(
    original: Callable[..., Any],
    outputs: Any,
    gradients: Any,
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *rest: Any,
    **options: Any,
) -> Any:
    shardings = live_shardings()
    start = (outputs, gradients, retain_graph, create_graph)
    if not shardings or detect_fake_mode() is not None:
        return original(*start, inputs, *rest, **options)
    named = _named_weights(shardings, inputs)
    if named and create_graph:
        raise RuntimeError("hotpass.shard has no second derivatives by the weights")
    unsharded = [weight.unsharded for weights in named.values() for weight in weights.values()]
    accumulates = options["accumulate_grad"]
    with contextlib.ExitStack() as stack:
        for sharding in shardings:
            for weight in sharding.weights:
                weight.follow_version()
            stack.callback(setattr, sharding, "wanted", sharding.wanted)
            sharding.wanted = set(named.get(sharding, {}).values() if accumulates else ())
        if in_lockstep := [sharding for sharding in shardings if sharding.executor.in_lockstep]:
            stack.enter_context(CollectiveWatcher(in_lockstep))
        try:
            if accumulates or not named:
                return original(*start, (*inputs, *unsharded), *rest, **options)
            found = list(original(*start, (*inputs, *unsharded), True, **options))
        except BaseException:
            for sharding in shardings:
                sharding.abandon_backward()
            raise
    (allows_unused,) = rest
    results = _with_shard_gradients(found[: len(inputs)], found[len(inputs) :], named)
    if not allows_unused and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return tuple(results)


def _named_weights(shardings: Sequence[Sharding], inputs: Sequence[Any]) -> Named:
    named = {}
    for sharding in shardings if inputs else ():
        known = sharding.weights_by_shard()
        if weights := {k: known[id(x)] for k, x in enumerate(inputs) if id(x) in known}:
            named[sharding] = weights
    return named


def _with_shard_gradients(results: list[Any], unsharded: list[Any], named: Named) -> list[Any]:
    """Adds to `results` the reduced gradients of the `unsharded` weights."""
    remaining = iter(unsharded)
    for sharding, weights in named.items():
        local = {weight: next(remaining) for weight in weights.values()}
        reduced = sharding.executor.reduce({w: g for w, g in local.items() if g is not None})
        if not reduced:
            continue
        shards = [weight.shard for weight in reduced]
        edges = [get_gradient_edge(shard) for shard in shards]  # which are not named as shards
        hooked = torch.autograd.grad(shards, edges, list(reduced.values()))
        reduced = dict(zip(reduced, hooked, strict=True))
        for position, weight in weights.items():
            if (gradient := reduced.get(weight)) is not None:
                direct = results[position]  # where the loss has used the shard itself
                results[position] = gradient if direct is None else direct + gradient
    return results
