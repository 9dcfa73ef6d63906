"""A small language model, and the same training on several ranks and in one process.

It is in float64, so that a wrong gradient cannot hide among the rounding errors of ten steps.
"""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

STEPS = 10
VOCABULARY, WIDTH, HIDDEN = 101, 47, 97  # none divides by 2 or by 3


class Layer(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its head is its embedding, which it uses from outside that module."""

    def __init__(self, *, hidden=HIDDEN, layers=4, checkpoints=False, spare=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(hidden) for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH)
        self.norm.bias.requires_grad_(False)
        self.spare = nn.Linear(1, 1) if spare else None  # unused, and with fewer rows than ranks
        self.checkpoints = checkpoints
        self.double()

    def hidden_states(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x

    def forward(self, ids):
        logits = self.norm(self.hidden_states(ids)) @ self.embedding.weight.T / WIDTH
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


def batch(step, part, rank):
    """Its length differs between ranks and between steps."""
    generator = torch.Generator().manual_seed(1000 * step + 10 * part + rank)
    return torch.randint(VOCABULARY, (2, 5 + 3 * rank + step % 4), generator=generator)


def call(net, ids, rank):
    return net(ids)


def adam(net):
    return torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.1, fused=True)


def train(
    net, *, alone=None, rank=None, steps=range(STEPS), parts=1, loss=call, clip=None, optimizer=None
):
    """Trains on this rank's data. With `alone`, trains on the data of that many ranks."""
    optimizer = optimizer or adam(net)
    ranks = range(alone) if alone else [dist.get_rank() if rank is None else rank]
    for step in steps:
        for part in range(parts):
            defers = part + 1 < parts and hasattr(net, "no_sync")
            with net.no_sync() if defers else contextlib.nullcontext():
                losses = [loss(net, batch(step, part, rank), rank) for rank in ranks]
                (sum(losses) / len(losses) / parts).backward()
        if clip is not None:
            assert whole(nn.utils.clip_grad_norm_(net.parameters(), clip)) > clip
        optimizer.step()
        optimizer.zero_grad()
    return [whole(parameter).detach() for parameter in net.parameters()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def seeded(make, **settings):
    torch.manual_seed(0)
    return make(**settings)


def assert_trains_like_one_process(wrap, make=Net, **settings):
    """Gives the wrapped model."""
    with torch.compiler.set_stance("force_eager"):
        expected = train(seeded(make), alone=dist.get_world_size(), **settings)
    net = wrap(seeded(make))
    torch.testing.assert_close(train(net, **settings), expected)
    return net


@contextlib.contextmanager
def counting_graphs():
    """Gives a list that gets one entry for each graph that is compiled inside."""
    counters, graphs = torch._dynamo.utils.counters["stats"], []
    before = counters["unique_graphs"]
    yield graphs
    graphs.extend(range(counters["unique_graphs"] - before))
