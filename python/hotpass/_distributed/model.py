"""Puts the parts together, and makes the `forward` of a sharded model."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree as pytree

from hotpass._capture.modules import CompiledForward
from hotpass._compat.frames import never_a_frame
from hotpass._distributed.building import Init, build_weights, describe
from hotpass._distributed.eager import wrap_modules
from hotpass._distributed.experts import find_experts, split_experts
from hotpass._distributed.layers import find_layers, find_sites
from hotpass._distributed.sharding import PeersRunEagerly, Sharding
from hotpass._distributed.watchers import WeightWatcher
from hotpass._options import Settings
from hotpass._support import history
from hotpass._support.errors import FallbackWarning


def shard_model(
    model: nn.Module, sharding: Sharding, settings: Settings, init: Init | None = None
) -> None:
    """Replaces by shards the parameters that `sharding` does not have yet, and compiles."""
    mesh, options = sharding.mesh, sharding.options
    layers = find_layers(model)
    sites = find_sites(model, layers)
    numbers: dict[object, int] = {layer: number for number, layer in enumerate(layers)}
    arguments = {
        "stage": options.zero_stage,
        "dtype": sharding.dtype,
        "memory_budget": options.budget,
        "offload": options.offload,
        "optimizer_states": options.states,
    }
    mesh.expect_same(
        {name: str(value) for name, value in arguments.items()}
        | describe(model, sites)
        | {f"the layer of {s.name}": str(numbers.get(s.layer)) for s in sites}
    )
    experts = {} if sharding.weights else find_experts(model, mesh)
    weights = build_weights(model, layers, sites, sharding, experts, init)
    sharding.manage(model, weights, [site.layer for site in sites])
    wrap_modules(sharding, model, sites)

    for module in model.modules():
        if type(own := vars(module).get("forward")) is CompiledForward:
            del module.forward  # the graphs that it has would not ask for their weights
            if own._override is not None:
                module.forward = own._override
    split_experts(experts, mesh)
    if not isinstance(own := vars(model).get("forward"), ShardedForward):
        vars(model)["forward"] = ShardedForward(sharding, model, settings, own)
    vars(model)["no_sync"] = sharding.no_sync


def _forwards_in(model: nn.Module) -> list["ShardedForward"]:
    forwards = (vars(module).get("forward") for module in model.modules())
    return [forward for forward in forwards if isinstance(forward, ShardedForward)]


def shardings_in(model: object) -> list[Sharding]:
    """Of `model` and of its parts."""
    forwards = _forwards_in(model) if isinstance(model, nn.Module) else []
    return list(dict.fromkeys(forward.sharding for forward in forwards))


def shard_additions(model: nn.Module) -> None:
    """Shards what has been put into or around a sharded model since, such as adapters."""
    shardings = shardings_in(model)
    known = {key for sharding in shardings for key in sharding.weights_by_shard()}
    added = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in known]
    if added and len(shardings) != 1:
        raise ValueError(f"{added[0]} is in none of the sharded models. Shard its module too.")
    if added:
        shard_model(model, shardings[0], _forwards_in(model)[0]._settings)


class ShardedForward(CompiledForward):
    def __init__(self, sharding: Sharding, module: nn.Module, *rest: Any) -> None:
        super().__init__(module, *rest)
        self.sharding = sharding
        options, ranks = sharding.options, sharding.mesh.everyone.count
        name = type(module).__name__
        self._record = history.ShardingRecord(name, options.zero_stage, ranks, options.budget)

    def rebuilt(self, module: nn.Module, override: Any) -> CompiledForward:
        return ShardedForward(self.sharding, module, self._settings, override, self._family)

    @never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.sharding.is_in_forward:  # a `forward` that has replaced this one calls it, say
            return CompiledForward.__call__(self, *args, **kwargs)
        return self._run_pass(args, kwargs)

    @torch.compiler.disable
    def _run_pass(self, args: Any, kwargs: Any) -> Any:
        sharding = self.sharding
        if sharding.dtype is not None:
            args, kwargs = _replace((args, kwargs), self._is_uncast, lambda x: x.to(sharding.dtype))
        with sharding.forward(), WeightWatcher(sharding):
            try:
                outputs = CompiledForward.__call__(self, *args, **kwargs)
            except PeersRunEagerly:
                outputs = self._run_eagerly(args, kwargs)
            outputs = _replace(outputs, sharding.weight_behind, torch.clone)
        if self._record.schedule is not sharding.executor.schedule:
            self._record.schedule = sharding.executor.schedule
            for each in (self._hotpass_history, history.everything):
                each.shardings[self._record] = None
        for output in pytree.tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(sharding.expect_backward)
        return outputs

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        warnings.warn(
            f"{self._record.model} runs eagerly on this rank, because it does on another of the "
            "same tensor-parallel or expert-parallel group",
            FallbackWarning,
            stacklevel=1,
        )
        with torch.compiler.set_stance("force_eager"):
            return self._eager()(*args, **kwargs)

    def _is_uncast(self, value: object) -> bool:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return is_float and value.dtype != self.sharding.dtype  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "A sharded model cannot be copied or pickled. Save its state_dict with "
            "torch.distributed.checkpoint."
        )


def _replace(tree: Any, test: Callable[[Any], object], change: Callable[[Any], Any]) -> Any:
    """Leaves `tree` itself alone if nothing in it passes the test."""
    if not any(map(test, pytree.tree_leaves(tree))):
        return tree
    return pytree.tree_map(lambda leaf: change(leaf) if test(leaf) else leaf, tree)
