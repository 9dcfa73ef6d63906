"""Lets a sharded model save and load the checkpoints of one that is not sharded."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from hotpass._distributed.mesh import local_part
from hotpass._distributed.sharding import Sharding


def accept_plain_state(module: nn.Module) -> None:
    """Has `load_state_dict` take this rank's shards from plain tensors. Nothing is sent."""
    module.register_load_state_dict_pre_hook(_split_on_load)  # type: ignore[no-untyped-call]


def _split_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    for name, shard in module._parameters.items():
        value: Any = state.get(prefix + name)
        is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
        if is_plain and isinstance(shard, DTensor) and value.shape == shard.shape:
            state[prefix + name] = split_like(shard, value)


def split_like(shard: DTensor, full: torch.Tensor) -> DTensor:
    mesh, placements = shard.device_mesh, shard.placements
    local = local_part(full.detach(), mesh, placements)
    local = local.to(shard.device, copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(local, mesh, placements, shape=shard.shape, stride=shard.stride())


@contextlib.contextmanager
def plain_parameters(shardings: Sequence[Sharding], *, receives: bool) -> Iterator[None]:
    """Every rank must enter. On those that `receive`, the modules meanwhile hold whole, plain
    parameters in host memory. The device holds one of them at a time."""
    with contextlib.ExitStack() as stack:
        for sharding in shardings:
            if sharding.shows_plain:
                continue
            sharding.shows_plain = True
            stack.callback(setattr, sharding, "shows_plain", False)
            for weight in sharding.weights:
                sharding.executor.is_current &= not weight.find_shard()
                stack.callback(weight.show, weight.shard)
                if (full := _gathered(weight.shard, receives)) is not None:
                    weight.show(nn.Parameter(full, weight.shard.requires_grad))
        yield


@contextlib.contextmanager
def plain_optimizer_state(optimizer: torch.optim.Optimizer, *, receives: bool) -> Iterator[None]:
    """Every rank must enter. On those that `receive`, `state_dict()` is meanwhile a plain one."""
    state = optimizer.state_dict()
    state["state"] = {
        key: pytree.tree_map_only(DTensor, lambda x: _gathered(x, receives), values)
        for key, values in sorted(state["state"].items())
    }
    with optimizer.register_state_dict_post_hook(lambda *unused: state):
        yield


def _gathered(tensor: DTensor, receives: bool) -> torch.Tensor | None:
    with torch.no_grad():
        full = tensor.full_tensor()
        return (
            full.to("cpu", copy=True, memory_format=torch.contiguous_format) if receives else None
        )
