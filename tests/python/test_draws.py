"""Random operators that are generated: their distributions, and their numbers in backward."""

import pytest
import torch
from conformance.compare import calls_left_to_torch
from torch import distributions

import hotpass

COUNT = 20_000
# How to draw beside a tensor, and what that must give.
DRAWS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device), distributions.Uniform(0, 1)),
    "uniform": (lambda x: torch.empty_like(x).uniform_(-1, 3), distributions.Uniform(-1, 3)),
    "randn": (torch.randn_like, distributions.Normal(0, 1)),
    "normal": (lambda x: torch.empty_like(x).normal_(2, 0.5), distributions.Normal(2, 0.5)),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), distributions.Exponential(2)),
}


def draw_all(x):
    coins = x.new_empty(x.shape).bernoulli_(0.2), torch.bernoulli(torch.full_like(x, 0.7))
    return [*(draw(x) for draw, _ in DRAWS.values()), *coins]


def test_distributions(device):
    with calls_left_to_torch() as calls:
        drawn = torch.stack(hotpass.compile(draw_all)(torch.ones(COUNT, device=device))).cpu()
    assert calls == {"aten.randint.low"}  # the seed
    limit = 2.3 / COUNT**0.5  # Kolmogorov and Smirnov's, for odds of 1 in 20,000
    for numbers, (_, distribution) in zip(drawn, DRAWS.values(), strict=False):
        assert (
            distribution.cdf(numbers.sort().values) - torch.linspace(0, 1, COUNT)
        ).abs().max() < limit
    assert (drawn[-2:].mean(1) - torch.tensor([0.2, 0.7])).abs().max() < limit
    assert (drawn.corrcoef() - torch.eye(len(drawn))).abs().max() < 2 * limit


def test_narrow_uniform_numbers_stay_below_one(device):
    x = torch.ones(COUNT, device=device, dtype=torch.bfloat16)
    assert hotpass.compile(lambda x: torch.rand_like(x))(x).max() < 1


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_sees_the_numbers_that_forward_drew(create_graph, device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = hotpass.compile(lambda x: x * sum(draw_all(x.detach())))(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=create_graph)
    torch.testing.assert_close(gradient, y)


def test_bad_probability_raises():
    with pytest.raises(RuntimeError, match="probability"):
        hotpass.compile(lambda p: torch.bernoulli(p))(torch.tensor([0.5, 1.5]))


def test_own_generator_is_used():
    generator = torch.Generator()
    draw = lambda x: x + torch.randn(4, generator=generator)  # noqa: E731
    results = [
        (generator.manual_seed(3), f(torch.zeros(4)))[1] for f in (hotpass.compile(draw), draw)
    ]
    torch.testing.assert_close(*results)
