"""A sharded model under Accelerate, and so under the trainers that are built on it.

Checkpoints are the files that DDP would write. They load on any number of ranks, sharded or not.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hotpass._distributed.checkpoints import plain_optimizer_state, plain_parameters
from hotpass._distributed.model import shard_additions, shardings_in
from hotpass._distributed.optimizers import shardings_trained_by, switch_to_shards

Method = Callable[..., Any]


def prepare_model(original: Method, self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its evaluation mode does all but wrap the model in DDP."""
    shardings = shardings_in(model)
    if not shardings:
        return original(self, model, *args, **kwargs)
    if self.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        raise ValueError(f"hotpass.shard takes the place of {self.distributed_type.value}")
    for mesh in (sharding.mesh for sharding in shardings):
        if mesh.tensor_axes or mesh.everyone.count != self.num_processes:
            raise ValueError(
                "Accelerate gives each process other data, so the mesh of hotpass.shard must have "
                "all processes, and no tensor parallelism"
            )
    shard_additions(model)
    if _load_into_shards not in self._load_model_state_pre_hook.values():
        self.register_load_state_pre_hook(_load_into_shards)
    return original(self, model, device_placement=False, evaluation_mode=True)


def prepare_optimizer(
    original: Method, self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    if _has_sharded_model(self):
        switch_to_shards(unwrapped(optimizer))
        shardings_trained_by(unwrapped(optimizer))
    return original(self, optimizer, *args, **kwargs)


def get_state_dict(original: Method, self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """As under FSDP, it is empty on the ranks that do not write."""
    shardings = shardings_in(model)
    with plain_parameters(shardings, receives=_writes(self)):
        return original(self, model, *args, **kwargs) if _writes(self) or not shardings else {}


def save_state(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for optimizer in map(unwrapped, self._optimizers if _has_sharded_model(self) else ()):
            stack.enter_context(plain_optimizer_state(optimizer, receives=_writes(self)))
        return original(self, *args, **kwargs)


def load_state(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The files are mapped on the host, and each rank reads its own part."""
    if _has_sharded_model(self):
        kwargs.setdefault("map_location", "cpu")
        if len(args) < 2:
            kwargs["load_kwargs"] = {"mmap": True, **(kwargs.get("load_kwargs") or {})}
    return original(self, *args, **kwargs)


def unwrapped(optimizer: Any) -> Any:
    while getattr(optimizer, "accelerator_state", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def _has_sharded_model(accelerator: Any) -> bool:
    return any(map(shardings_in, accelerator._models))


def _writes(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return bool(accelerator.is_local_main_process if on_each_node else accelerator.is_main_process)


def _load_into_shards(models: list[Any], folder: str) -> None:
    models[:] = [_Loader(model) if shardings_in(model) else model for model in models]


class _Loader:
    """Stands for a model in `safetensors.torch.load_model`, which cannot tell what shards tie."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any], **options: Any) -> Any:
        own = self._model.state_dict(keep_vars=True)
        values = {id(own[name]): value for name, value in state.items() if name in own}
        tied = {name: values[id(tensor)] for name, tensor in own.items() if id(tensor) in values}
        return self._model.load_state_dict({**tied, **state}, **options)
