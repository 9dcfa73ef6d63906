"""Puts the parts together, and makes the `forward` of a sharded model."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree as pytree

from hotpass._distributed.building import Init, build_weights, describe
from hotpass._distributed.collectives import Collectives
from hotpass._distributed.eager import WeightWatcher, wrap_modules
from hotpass._distributed.layers import find_layers, find_sites
from hotpass._distributed.planning import Options, Planner
from hotpass._distributed.schedule_executor import ScheduleExecutor
from hotpass._distributed.sharding import Sharding, active
from hotpass._support import history


def split_model(
    model: nn.Module, options: Options, dtype: torch.dtype | None, init: Init | None
) -> Sharding:
    """Replaces the model's parameters by shards."""
    collectives = Collectives(_device_for(model))
    layers = find_layers(model)
    sites = find_sites(model, layers)
    numbers: dict[object, int] = {layer: number for number, layer in enumerate(layers)}
    settings = {
        "stage": options.zero_stage,
        "dtype": dtype,
        "memory_budget": options.budget,
        "offload": options.offload,
        "optimizer_states": options.states,
    }
    collectives.expect_same(
        {name: str(value) for name, value in settings.items()}
        | describe(model, sites)
        | {f"the layer of {s.name}": str(numbers.get(s.layer)) for s in sites}
    )
    weights = build_weights(model, layers, sites, collectives, dtype, init)
    planner = Planner(weights, [site.layer for site in sites], collectives, options)
    sharding = Sharding(ScheduleExecutor(weights, planner, collectives, options))
    wrap_modules(sharding, model, sites)
    return sharding


def _device_for(model: nn.Module) -> torch.device:
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if len(gpus) > 1:
        found = ", ".join(sorted(map(str, gpus)))
        raise ValueError(f"hotpass.shard takes a model on one device, and this one is on {found}")
    if gpus:
        return gpus.pop()
    if dist.get_backend() != "gloo" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class ShardedForward:
    def __init__(self, sharding: Sharding, compiled: Any, dtype: torch.dtype | None) -> None:
        self.sharding, self._compiled, self._dtype = sharding, compiled, dtype
        options, collectives = sharding.executor.planner.options, sharding.executor.collectives
        name = type(compiled.__self__).__name__
        self._record = history.ShardingRecord(
            name, options.zero_stage, collectives.count, options.budget
        )

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sharding = self.sharding
        if active.sharding is sharding:  # the model calls itself
            return self._compiled(*args, **kwargs)
        if self._dtype is not None:
            args, kwargs = _replace((args, kwargs), self._is_uncast, lambda x: x.to(self._dtype))
        with sharding.forward(), WeightWatcher(sharding):
            outputs = self._compiled(*args, **kwargs)
            outputs = _replace(outputs, sharding.weight_behind, torch.clone)
        if self._record.schedule is not sharding.executor.schedule:
            self._record.schedule = sharding.executor.schedule
            for each in (self._hotpass_history, history.everything):
                each.shardings[self._record] = None
        for output in pytree.tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.register_hook(sharding.expect_backward)
        return outputs

    def _is_uncast(self, value: object) -> bool:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return is_float and value.dtype != self._dtype  # type: ignore[attr-defined]

    @property
    def _hotpass_history(self) -> Any:
        return self._compiled._hotpass_history

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._compiled)

    @property
    def __name__(self) -> str:
        return "forward"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A sharded model cannot be copied or pickled. Save its state_dict with "
            "torch.distributed.checkpoint."
        )


def _replace(tree: Any, test: Callable[[Any], object], change: Callable[[Any], Any]) -> Any:
    """Leaves `tree` itself alone if nothing in it passes the test."""
    if not any(map(test, pytree.tree_leaves(tree))):
        return tree
    return pytree.tree_map(lambda leaf: change(leaf) if test(leaf) else leaf, tree)
