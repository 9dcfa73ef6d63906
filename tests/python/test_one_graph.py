"""Habits of real model code that must leave one graph, compiled once."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotpass


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def assert_follows_eager(function, calls, **settings):
    compiled = hotpass.compile(copy.deepcopy(function), **settings)
    for args in calls:
        torch.testing.assert_close(compiled(*copy.deepcopy(args)), function(*copy.deepcopy(args)))


def batches(device):
    for length, padded in (5, True), (6, False), (7, True), (8, False):
        ids = torch.randint(1, 9, (3, length), device=device)
        ids[0, -1] *= not padded
        yield (ids,)


CONDITIONS = {
    "tensor": lambda pads: pads.any(),
    "or": lambda pads: torch.tensor(False) or pads.any(),
    "not": lambda pads: not (~pads).all(),
    "item": lambda pads: pads.sum().item() > 0,
    "bool": lambda pads: bool(pads[:, -1].any()),
}


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_branch_in_a_loop_gives_one_graph_for_each_outcome(condition, device):
    def encode(ids):
        pads, x = ids == 0, ids.float()
        for _ in range(3):
            x = (x.masked_fill(pads, 5) if condition(pads) else x * 2).sin()
        return x

    assert_follows_eager(encode, batches(device), fullgraph=True)
    assert graphs() == 2


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x, gate):
        return self.linear(x) if gate.any() else x


class GatedStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Gated() for _ in range(4))

    def forward(self, x, gates):
        for layer, gate in zip(self.layers, gates, strict=True):
            x = layer(x, gate)
        return x


def test_equal_layers_each_decide_their_own_branch():
    gates = [[torch.tensor([bit == "1"]) for bit in bits] for bits in ("1110", "1101")]
    assert_follows_eager(GatedStack(), [(torch.ones(2), each) for each in gates])


@pytest.mark.parametrize("write", [lambda m: m.zero_(), lambda m: m[:2].data.zero_()])
def test_branch_sees_what_the_graph_has_written(write):
    def function(mask):
        write(mask)
        return mask + 1 if mask.any() else mask - 1

    assert_follows_eager(function, [(torch.ones(2, dtype=torch.long),)])


def test_branch_on_a_random_number_is_taken_anew():
    coin = hotpass.compile(lambda x: x + 1 if torch.randint(2, ()) else x)
    assert {coin(torch.tensor(0)).item() for _ in range(20)} == {0, 1}


class Counting(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.linear, self.calls = nn.Linear(2, 2), calls

    def forward(self, x):
        return self.linear(x) + self.calls


def test_counters_that_a_trainer_sets_are_inputs_and_stay_apart():
    eager = nn.Sequential(*(Counting(0) for _ in range(4)))
    compiled = hotpass.compile(copy.deepcopy(eager))
    for step in range(2, 7):
        for model in (eager, compiled):
            for index, layer in enumerate(model):
                layer.calls = step if step < 5 else step * index
        torch.testing.assert_close(compiled(torch.ones(2)), eager(torch.ones(2)))
    assert graphs() == 2


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.adapter = nn.Embedding(9, 4).requires_grad_(False), nn.Linear(4, 4)
        self.add_hook()

    def add_hook(self):
        self.embed.register_forward_hook(lambda module, args, output: output.requires_grad_(True))

    def forward(self, ids, with_embeddings=False):
        x = self.embed(ids)
        loss = checkpoint(self.adapter, x, use_reentrant=True).square().sum()
        return (loss, x) if with_embeddings else loss


def test_hooks_that_only_require_a_gradient_may_pile_up(device):
    eager, ids = Adapted().to(device), torch.arange(6, device=device)
    compiled = hotpass.compile(copy.deepcopy(eager), fullgraph=True)
    for _ in range(3):
        for model in (eager, compiled):
            model.add_hook()
            model(ids).backward()
    torch.testing.assert_close(compiled.adapter.weight.grad, eager.adapter.weight.grad)
    assert graphs() == 1
    for model in (eager, compiled):
        model.embed.register_forward_hook(lambda module, args, output: output * 2)
    torch.testing.assert_close(compiled(ids), eager(ids))


def test_new_leaf_that_is_returned_gets_its_gradient():
    eager, gradients = Adapted(), []
    for model in (eager, hotpass.compile(copy.deepcopy(eager))):
        loss, embeddings = model(torch.arange(6), with_embeddings=True)
        loss.backward()
        gradients.append(embeddings.grad)
    torch.testing.assert_close(*gradients)
