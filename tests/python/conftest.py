import pytest
import torch
from emulation import emulated_cuda  # noqa: F401
from isolation import fresh_start, temporary_cache  # noqa: F401

from hotpass._capture.layers import stacks
from hotpass._lowering import core


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def deterministic(monkeypatch):
    """Nothing is added atomically, and nothing is chosen by timing."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def dumped(monkeypatch, tmp_path):
    """Gives the text of a stage, such as "forward-plan", of all graphs compiled in this test."""
    monkeypatch.setenv("HOTPASS_DUMP", str(tmp_path))
    return lambda stage: "".join(path.read_text() for path in tmp_path.glob(f"*/{stage}.txt"))


@pytest.fixture
def texts(monkeypatch):
    """The IR modules that the core has been given."""
    seen, executable = [], core.Executable

    def build(text, *rest):
        seen.append(text)
        return executable(text, *rest)

    monkeypatch.setattr(core, "Executable", build)
    return seen


@pytest.fixture
def traced(monkeypatch):
    """The keys of the layers that Dynamo has traced."""
    keys, original = [], stacks._trace

    def trace(call, *args):
        keys.append(call.key)
        return original(call, *args)

    monkeypatch.setattr(stacks, "_trace", trace)
    return keys
