"""Layers that update a key-value cache, or another object that they are given, are reused too."""

import types

import pytest
import torch
import transformers
from frontend import graphs, through_backend, twins
from torch import nn

import hotpass

WIDTH = 4
DEPTH = 5


class Memory:
    def __init__(self):
        self.slots = {}
        self.count = 0

    def update(self, x, index):
        self.count += 1
        self.slots[index] = x * 2
        return self.slots[index]


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, dtype=torch.double)
        self.index = index

    def forward(self, x, memory):
        return x + memory.update(self.linear(x), self.index).tanh()


class Model(nn.Module):
    def __init__(self, layer=Layer, memory=Memory):
        super().__init__()
        self.layers = nn.ModuleList(layer(index) for index in range(DEPTH))
        self.memory = memory

    def forward(self, x):
        memory = self.memory()
        for layer in self.layers:
            x = layer(x, memory)
        return x, memory


def assert_same_step(compiled, eager):
    def step(model):
        model.zero_grad()
        y, memory = model(x)
        (y.square().sum() + sum(kept.sin().sum() for kept in memory.slots.values())).backward()
        return y, vars(memory), [parameter.grad for parameter in model.parameters()]

    x = torch.randn(3, WIDTH, dtype=torch.double, requires_grad=True)
    torch.testing.assert_close(step(compiled), step(eager), check_stride=True)


class KeepsItsArgument(Memory):
    def update(self, x, index):
        self.slots[index] = x
        return x.cos()


class KeepsSomethingElse(Memory):
    def update(self, x, index):
        self.slots[index] = x[:, 1:]
        self.count = self.count + x.detach().sum()
        return x.cos()


class CopiesIntoItsOwn(Memory):
    def update(self, x, index):
        self.slots[index] = torch.zeros(3, 2, dtype=x.dtype)
        self.slots[index].copy_(x[:, -2:])
        return x


class Doubled(Layer):
    def forward(self, x, memory):
        first = memory.update(self.linear(x), self.index)
        return x + memory.update(first, index=self.index).tanh()


@pytest.mark.parametrize(
    ("layer", "memory", "compile"),
    [
        (Layer, Memory, through_backend),
        (Layer, KeepsItsArgument, hotpass.compile),
        (Doubled, Memory, hotpass.compile),
        (Layer, CopiesIntoItsOwn, hotpass.compile),
    ],
)
def test_only_the_side_effects_are_traced_again(layer, memory, compile, traced):
    eager, net = twins(Model(layer, memory), compile)
    assert_same_step(net, eager)
    assert traced == ["0", "1"]


def test_what_only_the_object_needs_stays_outside_the_layer_graph(traced):
    eager, net = twins(Model(memory=KeepsSomethingElse))
    assert_same_step(net, eager)
    assert len(traced) < DEPTH


def test_index_that_changes_later():
    eager, net = twins(Model())
    assert_same_step(net, eager)
    net.layers[3].index = eager.layers[3].index = 17
    assert_same_step(net, eager)


# Each of these gives the first two layers one graph, and a later layer another.


class UsesItsIndex(Layer):
    def forward(self, x, memory):
        return super().forward(x, memory) * (2 if self.index == 3 else 1)


class ReadsAnAttribute(Layer):
    def forward(self, x, memory):
        return super().forward(x, memory) * (2 if memory.count > 3 else 1)


class LooksForAnAttribute(Layer):
    def forward(self, x, memory):
        return super().forward(x, memory) * (2 if hasattr(memory, "full") else 1)


class FillsUp(Memory):
    def update(self, x, index):
        if index == 3:
            self.full = True
        return super().update(x, index)

    def is_full(self):
        return self.count > 3


class Asks(Layer):
    def forward(self, x, memory):
        return super().forward(x, memory) * (2 if memory.is_full() else 1)


class ComputesOtherwise(Memory):
    def update(self, x, index):
        return super().update(x + (1 if index == 3 else 0), index)


class KeepsMore(Memory):
    def update(self, x, index):
        kept = super().update(x, index)
        if index == 3:
            self.slots[-1] = x
        return kept


class SharesAnEarlierSlot(Memory):
    def update(self, x, index):
        kept = super().update(x, index)
        return self.slots[1] if index == 3 else kept


class Annotates(Memory):
    def update(self, x, index, notes):
        if index == 3:
            notes["scale"] = 2
        return super().update(x, index)


class ReadsItsNotes(Layer):
    def forward(self, x, memory):
        notes = {"scale": 1}
        return x + memory.update(self.linear(x), self.index, notes).tanh() * notes["scale"]


class Overwrites(Layer):
    def forward(self, x, memory):
        return x + memory.update(self.linear(x), self.index).add_(1).tanh()


scope = types.SimpleNamespace(weight=1)


class ReadsBeforeItCopies(Memory):
    def update(self, x, index):
        self.slots[index] = torch.ones_like(x)
        self.count = self.count + self.slots[index].sum()
        return self.slots[index].copy_(x)


class SetsAScope(Layer):
    def forward(self, x, memory):
        outer, scope.weight = scope.weight, 3
        y = super().forward(x, memory)
        scope.weight = outer
        return y


class ReadsTheScope(Memory):
    def update(self, x, index):
        self.count += scope.weight
        return x


class CountsDistinct(Memory):
    def update(self, x, index):
        self.count += not any(x is kept for kept in self.slots.values())
        self.slots[len(self.slots)] = x
        return x.cos()


class ShowsItsInputAndOutput(Layer):
    def forward(self, x, memory):
        y = self.linear(memory.update(x, self.index))
        memory.update(y, self.index)
        return y


class GivesASign(Memory):
    def update(self, x, index):
        self.slots[index] = x
        return -0.0 if index == 3 else 0.0


class TakesASign(Layer):
    def forward(self, x, memory):
        return x + x.tanh().copysign(memory.update(self.linear(x), self.index))


@pytest.mark.parametrize(
    ("layer", "memory"),
    [
        (SetsAScope, ReadsTheScope),
        (Layer, CountsDistinct),
        (ShowsItsInputAndOutput, CountsDistinct),
        (TakesASign, GivesASign),
        (UsesItsIndex, Memory),
        (ReadsAnAttribute, Memory),
        (LooksForAnAttribute, FillsUp),
        (Asks, FillsUp),
        (Layer, ComputesOtherwise),
        (Layer, KeepsMore),
        (Layer, SharesAnEarlierSlot),
        (ReadsItsNotes, Annotates),
        (Overwrites, Memory),
        (Layer, ReadsBeforeItCopies),
    ],
)
def test_layers_whose_side_effects_only_look_alike(layer, memory):
    eager, net = twins(Model(layer, memory))
    assert_same_step(net, eager)


def test_side_effect_that_changes_what_the_layer_reads_elsewhere():
    state = {"scale": 1}

    class Meddles(Memory):
        def update(self, x, index):
            if index in (3, 4):
                state["scale"] = 5 - index
            return super().update(x, index)

    class Scaled(Layer):
        def forward(self, x, memory):
            return super().forward(x, memory) * state["scale"]

    eager, net = twins(Model(Scaled, Meddles))
    assert_same_step(net, eager)


def stock(kind):
    sizes = {"num_hidden_layers": DEPTH, "hidden_size": 16, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_same_cache(compiled, eager, length):
    def step(model):
        model.zero_grad()
        output = model(ids, labels=ids)
        cache = [(layer.keys, layer.values) for layer in output.past_key_values.layers]
        (output.loss + cache[2][0].square().sum() + cache[4][1].sum()).backward()
        return output.loss, cache, [parameter.grad for parameter in model.parameters()]

    ids = torch.randint(32, (2, length))
    torch.testing.assert_close(step(compiled), step(eager), atol=1e-4, rtol=1e-4, check_stride=True)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2"])
def test_stock_model_with_its_default_cache(kind, traced):
    eager, net = twins(stock(kind))
    for length in (7, 9):
        assert_same_cache(net, eager, length)
    assert traced == ["0", "1"]
    assert graphs() == 1
