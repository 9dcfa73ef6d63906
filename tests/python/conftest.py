import os

import pytest
import torch
import torch._dynamo
from emulation import emulated_cuda  # noqa: F401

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


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def dumped(monkeypatch, tmp_path):
    """Gives the text of a stage, such as "forward-plan", of all graphs compiled in this test."""
    monkeypatch.setenv("HOTPASS_DUMP", str(tmp_path))
    return lambda stage: "".join(path.read_text() for path in tmp_path.glob(f"*/{stage}.txt"))
