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
    "equal": lambda pads: not torch.equal(pads, torch.zeros_like(pads)),
    "count": lambda pads: len(pads.nonzero()) > 0,
    "filled": lambda pads: torch.zeros_like(pads, dtype=torch.float).masked_fill_(pads, 1).mean(),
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


def test_stock_encoder_that_detects_a_causal_mask_is_one_graph():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert_follows_eager(
        encoder, [(torch.randn(2, 5, 16), mask) for mask in (causal, causal.flip(0))]
    )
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
    for _ in range(3):
        for model in (eager, compiled):
            model.add_hook()
        torch.testing.assert_close(compiled(ids), eager(ids))
    assert graphs() == 2


def test_new_leaf_that_is_returned_gets_its_gradient():
    eager, gradients = Adapted(), []
    for model in (eager, hotpass.compile(copy.deepcopy(eager))):
        loss, embeddings = model(torch.arange(6), with_embeddings=True)
        loss.backward()
        gradients.append(embeddings.grad)
    torch.testing.assert_close(*gradients)


def test_size_in_a_message_stays_symbolic(capsys):
    def function(x):
        print(f"got {len(x):03d} rows")
        return x * 2, f"{len(x) + 1} is next"

    compiled = hotpass.compile(function, fullgraph=True)
    assert [compiled(torch.ones(n))[1] for n in (2, 3)] == ["3 is next", "4 is next"]
    assert (capsys.readouterr().out, graphs()) == ("got 002 rows\ngot 003 rows\n", 1)


@torch.library.custom_op("test_one_graph::count", mutates_args=())
def count(ids: torch.Tensor, size: int) -> torch.Tensor:
    return ids.bincount(minlength=size).to(torch.uint32)


count.register_fake(lambda ids, size: ids.new_empty(size, dtype=torch.uint32))


class SortedExperts(nn.Module):
    """Sorts the tokens by expert, and runs each expert on its share, as many libraries do."""

    def __init__(self, count):
        super().__init__()
        self.router, self.weight = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8))
        self.count = count

    def forward(self, x):
        gates, ids = self.router(x).softmax(-1).topk(2)
        with torch.no_grad():
            in_order, order = ids.flatten().sort()
            counts = self.count(in_order, 4)
        shares = x[order // 2].split(counts.tolist())
        y = torch.cat([share @ self.weight[e].T for e, share in enumerate(shares)])
        y = torch.zeros_like(x).index_add(0, order // 2, y * gates.flatten()[order, None])
        return y.square().mean() + (counts.float() * self.router.bias).mean()


COUNTS = {
    "custom": lambda ids, size: count(ids, size),
    "method": lambda ids, size: ids.bincount(minlength=size),
}


@pytest.mark.parametrize("count", COUNTS.values(), ids=COUNTS)
def test_experts_that_split_by_their_counts_are_one_graph(count, device):
    eager = SortedExperts(count).to(device)
    compiled = hotpass.compile(copy.deepcopy(eager), fullgraph=True)
    for tokens in (12, 2, 30):
        x = torch.randn(tokens, 8, device=device)
        torch.testing.assert_close(
            *(torch.autograd.grad(m(x), list(m.parameters())) for m in (compiled, eager))
        )
    assert graphs() == 1


def test_activation_memory_budget_trades_saved_tensors_for_recomputing():
    def saved_at(share):
        torch._dynamo.reset()
        sizes, x = [], torch.ones(256, 8)
        net = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(4))
        )
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        )
        with torch._functorch.config.patch(activation_memory_budget=share), hooks:
            hotpass.compile(lambda x: net(x).sum())(x).backward()
        return sum(sizes)

    assert saved_at(0.0) < saved_at(0.6) < saved_at(1.0)


def test_squeeze_of_a_size_from_data_raises_where_the_graph_may_not_break():
    compiled = hotpass.compile(lambda x: x[x > 0].squeeze() * 2, fullgraph=True)
    assert compiled(torch.tensor([1, 2, 0])).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="squeeze of a size"):
        compiled(torch.tensor([1, 0, 0]))
