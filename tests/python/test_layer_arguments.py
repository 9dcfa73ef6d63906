"""Layers that are called with their index are reused only if nothing looks at it."""

import pytest
import torch
from frontend import assert_same_step, twins
from torch import nn

SCALES = {4: 2}


class Ignores(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))

    def forward(self, x, index, depth):
        return self[0](x).tanh()


class PassesOn(Ignores):
    def forward(self, x, index, depth):
        return self.attend(x, index=index, cache=None)

    def attend(self, x, cache, **named):
        return self[0](x).tanh() if cache is None else cache[named["index"]]


class LooksUp(Ignores):
    def forward(self, x, index, depth):
        return self[0](x).tanh() * SCALES.get(index, 1)


class Keeps(Ignores):
    def forward(self, x, index, depth):
        self.index = index
        return self[0](x).tanh()


class Reads(Ignores):
    def forward(self, x, index, depth):
        return self[0](x).tanh() * (2 if index > 2 else 1)


class ReadsItsLocals(Ignores):
    def forward(self, x, index, depth):
        return self[0](x).tanh() * (2 if locals()["index"] > 2 else 1)


class Wraps(Ignores):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) * (2 if args[1:] == (3,) else 1)


class Hooked(Ignores):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(scale_late_layers, with_kwargs=True)


def scale_late_layers(module, args, kwargs, output):
    return output * (2 if max(kwargs.values()) > 3 else 1)


class Model(nn.ModuleList):
    def forward(self, x):
        for index, layer in enumerate(self):
            x = layer(x, index, depth=index + 1)
        return x


@pytest.mark.parametrize(
    "layer", [Ignores, PassesOn, LooksUp, Keeps, Reads, ReadsItsLocals, Wraps, Hooked]
)
def test_index_as_an_argument(layer, traced):
    eager, net = twins(Model(layer() for _ in range(5)))
    assert_same_step(net, eager, torch.randn(3, 4, requires_grad=True))
    assert (len(traced) == 2) == (layer in (Ignores, PassesOn))
    assert [getattr(x, "index", 0) for x in net] == [getattr(x, "index", 0) for x in eager]
