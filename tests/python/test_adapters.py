"""Float32 adapters on a bfloat16 model, whose matmuls a GPU runs in bfloat16 terms."""

import pytest
import torch
import torch.nn.functional as F
from emulation import Emulator
from programs import BF16, Maker, assert_as_accurate_as_eager

import hotpass
from hotpass._runtime import kernels


@pytest.fixture
def gpu(device, monkeypatch):
    if device == "cpu":
        emulator = Emulator(80)
        monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    return device


def adapted(x, keeps, a, b):
    hidden = F.linear(x.to(a.dtype) * keeps * 1.25, a)
    return (x + F.linear(hidden, b) * 2).to(x.dtype), hidden


def inputs_for(device):
    new = Maker(device)
    keeps = new.integers(5, 1031, 264) > 0
    return [new(1031, 264, dtype=BF16), keeps, new(12, 264), new(264, 12)]


def test_they_are_as_accurate_as_float32(gpu, dumped):
    assert_as_accurate_as_eager(adapted, inputs_for(gpu))
    matmuls = [line for line in dumped("forward-plan").splitlines() if "matmul(" in line]
    assert [line.split("[")[0].split()[-1] for line in matmuls[:2]] == ["f32", "bf16"]
    assert "36]" in matmuls[0]


def test_infinities_stay_infinities(gpu):
    x, keeps, a, b = inputs = inputs_for(gpu)
    with torch.no_grad():
        x[3, 5] = a[2, 7] = b[9, 1] = torch.inf
        keeps[3, 5] = True
        for ours, eager in zip(hotpass.compile(adapted)(*inputs), adapted(*inputs), strict=True):
            assert torch.equal(ours.isnan(), eager.isnan())
            assert torch.equal(ours.isinf() * ours.sign(), eager.isinf() * eager.sign())
