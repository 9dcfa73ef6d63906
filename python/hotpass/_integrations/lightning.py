"""Lightning's DDP strategy, with `hotpass.shard` in place of DistributedDataParallel."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from hotpass._distributed.api import shard
from hotpass._distributed.checkpoints import plain_optimizer_state, plain_parameters
from hotpass._distributed.model import shard_additions, shardings_in
from hotpass._distributed.optimizers import shardings_trained_by


class ShardStrategy(DDPStrategy):
    """Takes the keywords of `hotpass.shard`, and those of `DDPStrategy` that start the processes.

    It shards the model inside the LightningModule, unless `configure_model` has already.
    Checkpoints are the files that DDP would write, and load on any number of ranks.
    """

    strategy_name = "hotpass"

    def __init__(
        self,
        *,
        stage: int,
        cluster_environment: Any = None,
        process_group_backend: str | None = None,
        timeout: Any = torch.distributed.default_pg_timeout,
        **settings: Any,
    ) -> None:
        super().__init__(
            cluster_environment=cluster_environment,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self._settings = {"stage": stage, **settings}
        inspect.signature(shard).bind(None, **self._settings)

    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if not shardings_in(module):
            if is_fitting and self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            for model in _models_in(module):
                shard(model, **self._settings)
        shard_additions(module)
        if any(sharding.mesh.tensor_axes for sharding in shardings_in(module)):
            raise ValueError("ShardStrategy gives each rank other data: no tensor parallelism")
        self.model_to_device()
        if is_fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for sharding in shardings_in(self.lightning_module):
                stack.enter_context(sharding.no_sync())
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with plain_parameters(shardings_in(self.lightning_module), receives=self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        with plain_optimizer_state(optimizer, receives=self.is_global_zero):
            return super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            shardings_trained_by(optimizer)
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """The shards stay on their device."""
        parts = (
            self.cluster_environment,
            self.precision_plugin,
            self.accelerator,
            self.checkpoint_io,
        )
        for part in parts:
            if part is not None:
                part.teardown()


def _models_in(module: LightningModule) -> list[nn.Module]:
    """What the steps call: the module itself if its `forward` joins several parts, else those."""
    parts = [child for child in module.children() if any(True for _ in child.parameters())]
    has_forward = type(module).forward is not LightningModule.forward
    has_own = any(True for _ in module.parameters(recurse=False))
    can_be_called = all(type(part).forward is not nn.Module.forward for part in parts)
    if has_forward and (has_own or len(parts) > 1 or not can_be_called):
        return [module]
    if has_own or not can_be_called:
        raise TypeError(
            f"ShardStrategy cannot tell what {type(module).__name__} calls. Give it a forward, or "
            "call hotpass.shard on its models in configure_model."
        )
    return parts
