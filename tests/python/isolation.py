"""What every suite imports, so that its tests are strict and start from nothing."""

import os
import sys

import pytest
import torch
import torch._dynamo
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from hotpass._runtime import recomputation

# Set on import, so that it also holds while test modules load and in child processes.
os.environ["HOTPASS_STRICT"] = "1"
os.environ["HOTPASS_VERIFY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["HOTPASS_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    recomputation.forget_calls()
    # `hotpass.shard` leaves hooks on all optimizers, which break the graph at their steps.
    if sharding := sys.modules.get("hotpass._distributed.optimizers"):
        sharding.follow_optimizers.cache_clear()
        _global_optimizer_pre_hooks.clear()
        _global_optimizer_post_hooks.clear()
