"""Torch's recurrent layers are library calls inside the graph."""

import pytest
import torch
from frontend import graphs, through_backend
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import hotpass

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 6, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 6, 2),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu", batch_first=True),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def assert_trains_alike(function, layer, batches, compile=hotpass.compile, **settings):
    def train(function):
        layer.zero_grad()
        torch.manual_seed(1)
        results = [tree_leaves(function(*batch)) for batch in batches]
        floats = [x for x in tree_leaves(results) if x.requires_grad]
        sum(x.float().square().sum() for x in floats).backward()
        strides = [x.stride() for x in floats]
        return results, strides, [p.grad for p in layer.parameters()]

    torch.testing.assert_close(train(compile(function, **settings)), train(function))


@each_layer
def test_any_length_is_one_graph(kind, device):
    layer = LAYERS[kind]().to(device, torch.float64)

    def function(x):
        layer.flatten_parameters()
        out, state = layer(x.sin())
        return out, layer(x, state)

    batches = [[torch.randn(n, n + 1, 5, device=device, dtype=torch.float64)] for n in (2, 7)]
    assert_trains_alike(function, layer, batches, fullgraph=True)
    assert graphs() == 1


@each_layer
@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_sequences(kind, is_sorted, device):
    layer = LAYERS[kind]().to(device, torch.float64)

    def function(x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)
        out, state = layer(packed)
        total = x.size(1) if kind == "gru" else None
        return pad_packed_sequence(out, kind == "lstm", 0.5, total), state

    batches = [
        (
            torch.randn(len(lengths), 7, 5, device=device, dtype=torch.float64, requires_grad=True),
            torch.tensor(sorted(lengths, reverse=True) if is_sorted else lengths),
        )
        for lengths in ([2, 5, 3], [7, 1, 1, 4])
    ]
    assert_trains_alike(function, layer, batches, fullgraph=True)
    assert graphs() == 1


def test_unsorted_lengths_raise_as_in_eager():
    compiled = hotpass.compile(lambda x, lengths: pack_padded_sequence(x, lengths).data)
    with pytest.raises(RuntimeError, match="sorted in decreasing order"):
        compiled(torch.randn(4, 2, 3), torch.tensor([2, 4]))


def test_packed_input_with_a_state_through_the_backend():
    layer = LAYERS["gru"]()
    packed = pack_padded_sequence(torch.randn(4, 3, 5), [2, 4, 1], enforce_sorted=False)
    batches = [(packed, torch.randn(2, 3, 6))]
    assert_trains_alike(lambda *a: layer(*a), layer, batches, through_backend, fullgraph=True)


def test_dropout_between_layers_under_a_checkpoint():
    layer = nn.GRU(5, 6, 2, dropout=0.5)

    def function(x):
        return checkpoint(lambda x: layer(x)[0].sin(), x, use_reentrant=False)

    assert_trains_alike(function, layer, [[torch.randn(4, 3, 5)]], fullgraph=True)


@pytest.mark.parametrize("kind", ["projected", "gru", "relu"])
def test_autocast(kind, device):
    layer = LAYERS[kind]().to(device)

    def function(x):
        with torch.autocast(device, torch.bfloat16):
            return layer(x)

    assert_trains_alike(function, layer, [[torch.randn(4, 3, 5, device=device)]], fullgraph=True)


def test_second_derivative():
    layer = LAYERS["gru"]().double()

    def function(x):
        return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)

    x = torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True)
    assert_trains_alike(function, layer, [[x]])
