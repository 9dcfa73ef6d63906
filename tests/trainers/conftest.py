"""Training libraries around a compiled model, each against its eager run: `make test-trainers`."""

import os

import pytest
from isolation import fresh_start, temporary_cache  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def fresh_accelerator():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
