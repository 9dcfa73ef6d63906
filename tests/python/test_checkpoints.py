"""What backward keeps of a checkpointed region, and what it computes again."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotpass

ROWS, WIDE = 64, 96


def train(function, x):
    """The gradient, and how many saved tensors are as wide as the regions are inside."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        (gradient,) = torch.autograd.grad(function(x), x)
    return gradient, sum(t.numel() >= ROWS * WIDE for t in saved)


@pytest.mark.parametrize("last", [nn.Identity, nn.Tanh])
@pytest.mark.parametrize("norm", [lambda x: F.rms_norm(x, (8,)), torch.sin], ids=["norm", "sin"])
def test_residual_branches_are_recomputed_one_at_a_time(norm, last, device, dumped):
    branches = [
        nn.Sequential(nn.Linear(8, WIDE), nn.GELU(), nn.Linear(WIDE, 8), last()).to(device)
        for _ in range(3)
    ]

    def loss(x):
        for branch in branches:
            x = x + checkpoint(branch, norm(x), use_reentrant=False)
        return x.square().mean()

    x = torch.randn(ROWS, 8, device=device, requires_grad=True)
    gradient, wide = train(hotpass.compile(loss), x)
    torch.testing.assert_close(gradient, train(loss, x)[0])
    assert wide == 0
    # A matmul without the mark `backward` is a recomputed one. No two branches' come in a row.
    matmuls = re.findall(r"= matmul\([^)]*\)( backward)?", dumped("backward"))
    assert "rrr" not in "".join("b" if mark else "r" for mark in matmuls)


@torch.library.custom_op("checkpoints::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, WIDE // x.size(1)) * torch.rand(len(x), WIDE, device=x.device)


noisy.register_fake(lambda x: x.new_empty(x.size(0), WIDE))


def test_custom_operator_is_recomputed_with_the_same_draws(device):
    def region(x):
        return (noisy(x.detach()) * x.sum(1, keepdim=True)).sin().sum(1)

    def loss(x):
        return checkpoint(region, x, use_reentrant=False).sum()

    x = torch.randn(ROWS, 8, device=device, requires_grad=True)
    results = []
    for function in (loss, hotpass.compile(loss)):
        torch.manual_seed(1)
        results.append([*train(function, x), torch.rand(3, device=device)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
