"""`memory_budget=` and `max_shapes=`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from frontend import assert_same_step, graphs, step, twins
from torch import nn

import hotpass
from hotpass._budget import format_bytes, parse_bytes
from hotpass._runtime import budget


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(64), nn.Linear(64, 192)
        self.mlp = nn.Sequential(
            nn.Linear(64, 256), nn.GELU(), nn.Dropout(dropout), nn.Linear(256, 64)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Stack(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(dropout) for _ in range(6)))

    def forward(self, x):
        return self.layers(x).square().mean()


def saved_bytes(model, x):
    """What autograd keeps between forward and backward, apart from the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(x)
    loss.sum().backward()
    weights = {p.data_ptr() for p in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def least_budget(model, x, **settings):
    with pytest.raises(hotpass.BudgetError, match="least that would do") as refusal:
        hotpass.compile(copy.deepcopy(model), memory_budget=1, **settings)(x)
    assert format_bytes(refusal.value.least) in str(refusal.value)
    return refusal.value.least


def test_tighter_budgets_save_less_and_give_the_same():
    model, x = Stack(), torch.randn(8, 128, 64)
    least, saved = least_budget(model, x), []
    for allowed in (least, int(1.5 * least), 100 * least):
        eager, net = twins(copy.deepcopy(model), memory_budget=allowed)
        assert_same_step(net, eager, x)
        saved.append(saved_bytes(net, x))
        assert saved[-1] < allowed
    assert saved[0] < saved[1] < saved[2] == saved_bytes(hotpass.compile(model), x)
    assert saved[0] < saved[2] / 4


def test_least_plan_does_not_compute_a_whole_chain_at_once():
    layers = [
        (nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.LayerNorm(32)) for _ in range(16)
    ]
    model, x = nn.Sequential(*(nn.Sequential(*layer) for layer in layers)), torch.randn(4096, 32)
    assert least_budget(model, x) < saved_bytes(hotpass.compile(model), x) / 2


def test_recomputed_dropout_draws_the_same_mask():
    model, x = Stack(dropout=0.3), torch.randn(4, 64, 64)
    tight = hotpass.compile(copy.deepcopy(model), memory_budget=least_budget(model, x))
    results = []
    for net in (tight, hotpass.compile(model)):
        torch.manual_seed(1)
        results.append(step(net, x))
    torch.testing.assert_close(*results)


def test_plan_is_for_the_largest_shapes():
    model, small, large = Stack(), torch.randn(2, 16, 64), torch.randn(8, 128, 64)
    shapes = {"x": large.shape}
    least = least_budget(model, small, max_shapes=shapes)
    assert least == pytest.approx(least_budget(model, large), rel=0.1)
    net, before = hotpass.compile(model, memory_budget=least, max_shapes=shapes), graphs()
    step(net, small)
    assert saved_bytes(net, large) < least
    assert graphs() == before + 1


def test_plans_again_when_something_else_takes_the_room(monkeypatch):
    model, x = Stack(), torch.randn(8, 128, 64)
    least = least_budget(model, x)
    eager, net = twins(model, memory_budget=10 * least)
    roomy = saved_bytes(net, x)
    monkeypatch.setattr(budget, "resident_bytes", lambda device: 9 * least)
    assert saved_bytes(net, x) < roomy / 2
    monkeypatch.setattr(budget, "resident_bytes", lambda device: 10 * least)
    with pytest.warns(hotpass.BudgetWarning, match="held outside it"):
        assert_same_step(net, eager, x)


def test_inference_is_never_refused():
    eager, net = twins(Stack(), memory_budget=1)
    x = torch.randn(2, 8, 64)
    with torch.no_grad():
        torch.testing.assert_close(net(x), eager(x))


@pytest.mark.parametrize(
    ("text", "count"),
    [("20GiB", 20 << 30), (" 1.5 gb ", 1_500_000_000), ("512M", 512_000_000), (2e9, 2 * 10**9)],
)
def test_sizes(text, count):
    assert parse_bytes(text) == count
    assert count <= parse_bytes(format_bytes(count)) < 1.01 * count


@pytest.mark.parametrize("text", ["", "GiB", "20 gigs", "-1GiB", "1,5GB", "nan", 0, 0.8, -4, True])
def test_bad_size(text):
    with pytest.raises((TypeError, ValueError), match="memory_budget"):
        hotpass.compile(torch.sin, memory_budget=text)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"xs": (2, 8, 64)}, "did you mean 'x'"),
        ({"x": (2, 8)}, r"but it is \(2, 8, 64\)"),
        ({"x": 8}, "entries such as"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        hotpass.compile(Stack(), memory_budget="1GiB", max_shapes=shapes)(torch.randn(2, 8, 64))
