"""Tensors that only torch can read: complex, unsigned, or negated or zeroed by a flag."""

import pytest
import torch
import torch.nn.functional as F
from frontend import assert_same_function
from torch.testing._internal.two_tensor import TwoTensor

import hotpass


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.uint16),
        lambda x: x.to(torch.complex64),
        lambda x: TwoTensor(x.to(torch.complex64), x.to(torch.complex64)),
    ],
    ids=["float8", "uint16", "complex", "subclass"],
)
def test_write_reaches_an_input(make, trains):
    def f(state, count, x):
        state.copy_(x.detach() * 2)
        count += 1
        return x.sin()

    state, count = make(torch.ones(3)), torch.zeros(())
    x = torch.tensor([1.0, 2, 3], requires_grad=trains)
    hotpass.compile(f, dynamic=False)(state, count, x)
    assert (getattr(state, "b", state).tolist(), count) == ([2, 4, 6], 1)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn], ids=str)
def test_twin_results_have_memory_of_their_own(dtype):
    first, second = hotpass.compile(lambda x: (x.clone(), x.clone()))(torch.ones(2).to(dtype))
    first.zero_()
    assert second.tolist() == [1, 1]


def test_twin_gradients_accumulate_apart():
    a, b = (torch.ones(sizes, dtype=torch.cfloat, requires_grad=True) for sizes in ((1, 2), (2, 1)))
    f = hotpass.compile(lambda z: (a.view(2) * z + b.view(2) * z).abs().sum())
    for _ in range(3):
        f(torch.ones(2, dtype=torch.cfloat)).backward()
    assert a.grad.flatten().tolist() == b.grad.flatten().tolist() == [3, 3]


def test_output_that_is_not_used():
    def f(x):
        z = torch.fft.rfft(x)
        return z.abs(), z.angle()

    x = torch.randn(8, requires_grad=True)
    got, want = (torch.autograd.grad(g(x)[0].sum(), x) for g in (hotpass.compile(f), f))
    torch.testing.assert_close(got, want)


def test_size_that_depends_on_data():
    x, mask = torch.randn(3, 4, requires_grad=True), torch.tensor([True, False, True])
    assert_same_function(lambda x, mask: torch.fft.rfft(x)[mask].abs(), x, mask, fullgraph=True)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sgn().sum() + 0,
        lambda y: torch.complex(torch.ones_like(y), y).conj().mul(2j).real.sum(),
    ],
    ids=["zeros", "negated"],
)
def test_gradient_that_arrives_with_a_flag(loss):
    x = torch.randn(3, requires_grad=True)
    got, want = (torch.autograd.grad(loss(f(x)), x)[0] for f in (hotpass.compile(F.silu), F.silu))
    assert got.tolist() == pytest.approx(want.clone().tolist())
