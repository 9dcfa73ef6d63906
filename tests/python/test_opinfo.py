"""A seeded slice of PyTorch's OpInfo database. `make test-opinfo` runs all of it."""

import random

import pytest
import torch
from conformance import opinfo
from conformance.compare import assert_matches, observe

SLICE = random.Random(0).sample(sorted(opinfo.names("cpu")), 60)


@pytest.mark.parametrize("name", SLICE)
def test_matches_eager(name, device):
    result = opinfo.check(name, device, samples=3)
    assert not result["failures"], "\n".join(result["failures"])
    if not result["passed"]:
        pytest.skip("aot_eager passes none of these samples")


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y * 1.001,
        lambda y: y.double(),
        lambda y: y.t().contiguous().t(),
        lambda y: 2 * y - y.detach(),
    ],
    ids=["value", "dtype", "strides", "gradient"],
)
def test_comparison_notices_a_wrong(fault):
    inputs = [torch.randn(3, 4, requires_grad=True)]
    got, want = observe(lambda x: fault(x.exp()), inputs), observe(torch.exp, inputs)
    with pytest.raises(AssertionError):
        assert_matches(got, want, lambda: observe(torch.exp, inputs, exact=True))
