"""Training libraries around a compiled model, each against its eager run: `make test-trainers`."""

import os

import pytest
import torch
import torch._dynamo

os.environ.update(HOTPASS_STRICT="1", HOTPASS_VERIFY="1", HF_HUB_OFFLINE="1")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["HOTPASS_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_start():
    from accelerate.state import AcceleratorState

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    AcceleratorState._reset_state(reset_partial_state=True)
