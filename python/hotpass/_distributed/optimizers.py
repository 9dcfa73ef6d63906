"""Follows the optimizers that train shards, through the hooks that all optimizers call."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hotpass._distributed.checkpoints import split_like
from hotpass._distributed.sharding import Sharding, live_shardings
from hotpass._distributed.weights import Weight

_COUNTERS = ("step", "mu_product", "eta", "mu")  # scalars in the state, even a scalar weight's

# For each optimizer that has been seen: its number of parameter groups and the number of models
# that had been sharded by then, and what those groups belong to.
_seen: "weakref.WeakKeyDictionary[Optimizer, tuple[tuple[int, int], list[weakref.ref[Sharding]]]]"
_seen = weakref.WeakKeyDictionary()
_sharded_models = 0
_has_stepped: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def follow_optimizers() -> None:
    """Is called for each model that is sharded."""
    global _sharded_models
    _sharded_models += 1
    if _sharded_models == 1:
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)


def shardings_trained_by(optimizer: Optimizer) -> list[Sharding]:
    """From its first call on, the optimizer also takes the state of a model that is not sharded."""
    counts = len(optimizer.param_groups), _sharded_models
    counts_then, found = _seen.get(optimizer, (None, []))
    if counts != counts_then:
        parameters = {id(parameter) for parameter in _parameters(optimizer)}
        for weight in _weights():
            if id(weight.original()) in parameters:
                raise RuntimeError(
                    f"This optimizer has {weight.name} as it was before hotpass.shard, which the "
                    "model no longer uses. Make the optimizer after hotpass.shard."
                )
        trained = [s for s in live_shardings() if not parameters.isdisjoint(s.weights_by_shard())]
        if trained and not found:
            optimizer.register_load_state_dict_pre_hook(_split_loaded_state)
            _split_state(optimizer)
        found = [weakref.ref(sharding) for sharding in trained]
        _seen[optimizer] = counts, found
    return [sharding for reference in found if (sharding := reference()) is not None]


def switch_to_shards(optimizer: Optimizer) -> None:
    """Gives an optimizer that was made too early the shards of its parameters."""
    shards = {id(weight.original()): weight.shard for weight in _weights()}
    for group in optimizer.param_groups:
        for position, parameter in enumerate(group["params"]):
            if (shard := shards.get(id(parameter))) is not None:
                group["params"][position] = shard
                if parameter in optimizer.state:
                    optimizer.state[shard] = optimizer.state.pop(parameter)


def _weights() -> Iterator[Weight]:
    for sharding in live_shardings():
        yield from sharding.weights


def _weights_by_shard() -> dict[int, Weight]:
    return {id(weight.shard): weight for weight in _weights()}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which runs a backward
    for sharding in shardings_trained_by(optimizer):
        executor = sharding.executor
        if not has_closure:
            executor.reduce_deferred()
        if executor.offload is not None:
            executor.offload.watch(optimizer)
            executor.offload.reload_all()


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *unused: Any) -> None:
    for sharding in shardings_trained_by(optimizer):
        sharding.executor.is_current = False
        if optimizer not in _has_stepped:
            sharding.executor.planner.check_optimizer(optimizer)
    _has_stepped.add(optimizer)


def _is_idle_for(optimizer: Optimizer) -> bool:
    """Whether the hooks have nothing to do, so that a compiled step may leave them out."""
    try:
        return not shardings_trained_by(optimizer)
    except RuntimeError:  # which the hook is to raise
        return False


vars(_before_step)["hotpass_is_idle_for"] = vars(_after_step)["hotpass_is_idle_for"] = _is_idle_for


def _split_state(optimizer: Optimizer) -> None:
    weights = _weights_by_shard()
    for parameter, state in optimizer.state.items():
        if id(parameter) in weights:
            state.update(_split(state, weights[id(parameter)]))


def _split_loaded_state(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
    weights = _weights_by_shard()
    keys = [key for group in loaded["param_groups"] for key in group["params"]]
    states = dict(loaded["state"])
    for key, parameter in zip(keys, _parameters(optimizer), strict=False):
        if key in states and id(parameter) in weights:
            states[key] = _split(states[key], weights[id(parameter)])
    return {**loaded, "state": states}


def _split(state: dict[str, Any], weight: Weight) -> dict[str, Any]:
    def converted(key: str, value: Any) -> Any:
        if type(value) is not torch.Tensor or key in _COUNTERS:
            return value
        if value.shape == weight.shard.shape:
            return split_like(weight.shard, value)
        mesh = weight.shard.device_mesh
        return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim) if value.ndim else value

    return {key: converted(key, value) for key, value in state.items()}
