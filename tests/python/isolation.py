"""What every suite imports, so that its tests are strict and start from nothing."""

import os

import pytest
import torch
import torch._dynamo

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
