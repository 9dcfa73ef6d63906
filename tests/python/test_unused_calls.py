"""A call whose result nothing uses still raises where eager does."""

import pytest
import torch
import torch.nn.functional as F
from test_grouped import programs_for

import hotpass

LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "indexing": lambda table, ids: table[ids].sum(),
    "scatter": lambda table, ids: table.index_add(0, ids, table[:3]),
    "loss": lambda table, ids: F.cross_entropy(table[:3], ids),
    "bag": lambda table, ids: F.embedding_bag(ids[None], table),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_bad_index_raises(name):
    @hotpass.compile(fullgraph=True)
    def f(table, ids):
        LOOKUPS[name](table, ids)
        return table.sin()

    table = torch.randn(5, 4, requires_grad=True)
    torch.testing.assert_close(f(table, torch.tensor([0, 1, 2])), table.sin())
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)index|range|bounds"):
        f(table, torch.tensor([0, 9, 2]))


@torch.library.custom_op("hotpass_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if (x <= 0).any():
        raise ValueError("it is not positive")
    return x.clone()


positive.register_fake(torch.empty_like)

# Each takes values between 0 and 1, and refuses those from -1 to 0.
CHECKS = {
    "binary cross entropy": lambda x: F.binary_cross_entropy(x, torch.ones_like(x)),
    "bernoulli": torch.bernoulli,
    "normal": lambda x: torch.normal(x, x),
    "poisson": torch.poisson,
    "multinomial": lambda x: torch.multinomial(x, 2).sum() + 1,
    "division": lambda x: 7 // x.ceil().long(),
    "remainder": lambda x: 7 % x.ceil().long(),
    "one hot": lambda x: F.one_hot(x.floor().long(), 2),
    "bincount": lambda x: x.floor().long().bincount(),
    "repeats": lambda x: x.repeat_interleave(x.floor().long() * 2 + 1),
    "masked scatter": lambda x: x.masked_scatter(x < 0, x[:1]),
    "histogram": lambda x: x.detach().log().histc(),
    "cholesky": lambda x: torch.linalg.cholesky(x.diag()),
    "singular values": lambda x: torch.linalg.svdvals(x.log().diag()).max(),
    "custom operator": lambda x: positive(x.detach()) * 2,
    "branch": lambda x: torch.cond(x[0] < 2, positive, torch.clone, (x.detach(),)),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CHECKS)
def test_bad_value_raises(name, trains):
    def f(x):
        CHECKS[name](x)
        return x.sin()

    compiled = hotpass.compile(f, fullgraph=True)
    x = torch.tensor([0.25, 0.5, 0.75], requires_grad=trains)
    torch.testing.assert_close(compiled(x), x.sin())
    bad = (-x).detach().requires_grad_(trains)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        f(bad)
    with pytest.raises(expected.type):
        compiled(bad)


def test_unused_arithmetic_is_not_run(texts):
    @hotpass.compile
    def f(x, w):
        (x @ w).softmax(1).exp()
        return x.sin()

    f(torch.randn(3, 4, requires_grad=True), torch.randn(4, 5))
    forward = programs_for(90, texts[0])[0]
    assert len(forward.sources()) == 1
    assert "matmul" not in forward.listing
