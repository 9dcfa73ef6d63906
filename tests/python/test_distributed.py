"""Compiled modules under DDP and FSDP2, on two Gloo processes."""

import copy

import torch
import torch.distributed as dist
from frontend import through_backend
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hotpass

RANKS = 2
WIDTH = 512


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


def replicate(net):
    return DistributedDataParallel(net, bucket_cap_mb=2)  # a bucket for every two layers


def shard(net):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*net, net):
        fully_shard(module, mesh=mesh)
    return net


WRAPPINGS = {
    "DDP outside": lambda net: replicate(hotpass.compile(net)),
    "DDP inside": lambda net: hotpass.compile(replicate(net)),
    "DDP inside, by backend": lambda net: through_backend(replicate(net)),
    "FSDP2 inside": lambda net: hotpass.compile(shard(net)),
    "FSDP2 outside": lambda net: shard(nn.Sequential(*map(hotpass.compile, net))),
}


def train(net, batches):
    """The weights after a step on each list of inputs."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for inputs in batches:
        optimizer.zero_grad()
        (sum(net(x).square().mean() for x in inputs) / len(inputs)).backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.parameters()]


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    net = nn.Sequential(*(Layer() for _ in range(6)))
    batches = [[torch.randn(3 + step + r, WIDTH) for r in range(RANKS)] for step in range(3)]
    expected = train(copy.deepcopy(net), batches)
    for name, wrap in WRAPPINGS.items():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        weights = train(wrap(copy.deepcopy(net)), [[inputs[rank]] for inputs in batches])
        torch.testing.assert_close(weights, expected, msg=f"{name}: {{}}".format)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"], name
    dist.destroy_process_group()


def test_ranks_with_different_batch_sizes_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=RANKS)
