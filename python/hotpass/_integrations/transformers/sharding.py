"""A sharded model under `Trainer`, `save_pretrained` and `generate`, and its experts."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hotpass._distributed.checkpoints import plain_optimizer_state, plain_parameters
from hotpass._distributed.experts import Experts, exchange
from hotpass._distributed.model import shardings_in
from hotpass._distributed.watchers import WeightWatcher
from hotpass._integrations.accelerate import unwrapped
from hotpass._integrations.transformers.experts import has_stock_forward
from hotpass._integrations.transformers.forward import run_experts

Method = Callable[..., Any]


def save_model(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    with plain_parameters(shardings_in(self.model), receives=self.args.should_save):
        return original(self, *args, **kwargs)


def save_optimizer(original: Method, self: Any, folder: str) -> Any:
    if not shardings_in(self.model):
        return original(self, folder)
    with plain_optimizer_state(unwrapped(self.optimizer), receives=self.args.should_save):
        return original(self, folder)


def load_optimizer(original: Method, self: Any, folder: str | None) -> None:
    """`Trainer` would put the whole of the state on each GPU."""
    if folder is None or not shardings_in(self.model):
        return original(self, folder)  # type: ignore[no-any-return]
    trainer = sys.modules["transformers.trainer"]
    paths = [
        os.path.join(folder, name) for name in (trainer.OPTIMIZER_NAME, trainer.SCHEDULER_NAME)
    ]
    if all(map(os.path.isfile, paths)):
        for target, path in zip((self.optimizer, self.lr_scheduler), paths, strict=True):
            target.load_state_dict(torch.load(path, "cpu", weights_only=True, mmap=True))


def save_pretrained(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a `state_dict`, every rank must call it, and the first one writes."""
    is_given = kwargs.get("state_dict", args[2] if len(args) > 2 else None) is not None
    shardings = [] if is_given else [s for s in shardings_in(self) if not s.shows_plain]
    if not shardings:
        return original(self, *args, **kwargs)
    writes = dist.get_rank() == 0
    with plain_parameters(shardings, receives=writes):
        return original(self, *args, **kwargs) if writes else None


def generate(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank that has finished must go on calling the model until all have."""
    if kwargs.get("synced_gpus") is not True and shardings_in(self):
        kwargs["synced_gpus"] = dist.get_world_size() > 1
    return original(self, *args, **kwargs)


def run_encoder(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """`generate` calls the encoder on its own, which takes a forward pass of the schedule."""
    sharding = getattr(vars(self).get("forward"), "sharding", None)
    if sharding is None:
        return original(self, *args, **kwargs)
    with sharding.forward(), WeightWatcher(sharding):
        return original(self, *args, **kwargs)


def describe_experts(module: nn.Module) -> Experts | None:
    if not all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj")):
        return None
    if not has_stock_forward(module):
        raise TypeError(f"expert_axis cannot split {type(module).__name__}, whose forward differs")
    return Experts(module._parameters["down_proj"].size(0), _experts_forward)  # type: ignore[union-attr]


def _experts_forward(
    self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def run(rows: Tensor, ids: Tensor) -> Tensor:
        return run_experts(self, rows, ids[:, None], rows.new_ones(rows.size(0), 1))

    return exchange(self, run, hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
