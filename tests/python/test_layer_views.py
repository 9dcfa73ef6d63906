"""Layers that return views of a tensor that they have made are still traced once."""

import pytest
import torch
from frontend import assert_same_step, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

CUTS = {
    "slices": lambda y, n: (y[:, :n], y[:, n:]),
    "split": lambda y, n: y.split([n, y.size(1) - n], 1),
    "whole and part": lambda y, n: (y[:, :n], y),
    "one part": lambda y, n: (y[:, 1 : n + 1], y[:, n:].sin()),
}


class Joint(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.linear, self.cut = nn.Linear(4, 4), cut

    def forward(self, text, image):
        image = image[:, -3:] if self.cut is CUTS["whole and part"] else image
        return self.cut(self.linear(torch.cat([text, image], 1)).sin(), text.size(1))


class Streams(nn.Module):
    def __init__(self, cut, call):
        super().__init__()
        self.layers, self.call = nn.ModuleList(Joint(cut) for _ in range(6)), call

    def forward(self, text, image):
        for layer in self.layers:
            text, image = self.call(layer, text, image)
        return torch.cat([text, image], 1)


def plainly(layer, *inputs):
    return layer(*inputs)


def checkpointed(layer, *inputs):
    return checkpoint(layer.__call__, *inputs, use_reentrant=False)


def writing(layer, *inputs):
    part, whole = layer(*inputs)
    whole += 1
    return part, whole


@pytest.mark.parametrize(
    ("cut", "call"),
    [
        ("slices", checkpointed),
        ("split", plainly),
        ("whole and part", writing),
        ("one part", plainly),
    ],
)
def test_layers_are_reused(cut, call, traced, texts):
    eager, net = twins(Streams(CUTS[cut], call))
    for length in (5, 7):
        assert_same_step(net, eager, torch.randn(2, length, 4), torch.randn(2, 3, 4))
    assert traced == ["0", "1", "2"]
    (text,) = texts
    assert text.count("call_forward") == (0 if cut in ("split", "one part") else 5)
