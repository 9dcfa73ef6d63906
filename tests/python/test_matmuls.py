"""Rewrites around matmuls: merging them, and the head with its loss."""

import re

import pytest
import torch
import torch.nn.functional as F
from programs import BF16, Maker, assert_as_accurate_as_eager

import hotpass

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)


def input_and_weights(device, sizes, dtype=torch.float32):
    x, *weights = (Maker(device)(*size, dtype=dtype) for size in sizes)
    return [x, *(torch.nn.Parameter(w / w.size(-1) ** 0.5) for w in weights)]


def matmuls(text):
    return len(re.findall(r"= matmul\(", text))


@each_dtype
def test_projections_of_one_input_are_one_matmul(dtype, device, dumped):
    def f(x, wq, wk, wv, bq, bv):
        q, k, v = F.linear(x, wq, bq), F.linear(x, wk), F.linear(x, wv, bv)
        return x + q.tanh() * (k * v).sum(-1, keepdim=True).sigmoid()

    sizes = [(3, 21, 32), (32, 32), (8, 32), (8, 32), (32,), (8,)]
    assert_as_accurate_as_eager(f, input_and_weights(device, sizes, dtype))
    assert (matmuls(dumped("forward")), matmuls(dumped("backward"))) == (1, 2)


def test_merged_matmuls_under_autocast(device, dumped):
    def f(x, gate, up, gate_bias, up_bias):
        with torch.autocast(device, BF16):
            return F.silu(F.linear(x, gate, gate_bias)) * F.linear(x, up, up_bias)

    sizes = [(2, 19, 24), (40, 24), (40, 24), (40,), (40,)]
    assert_as_accurate_as_eager(f, input_and_weights(device, sizes))
    assert (matmuls(dumped("forward")), matmuls(dumped("backward"))) == (1, 2)


def test_unused_head_beside_a_used_one_gets_no_gradient():
    x, first, second = input_and_weights("cpu", [(8, 8)] * 3)
    y, _ = hotpass.compile(lambda: (F.linear(x, first), F.linear(x, second)))()
    y.sum().backward()
    assert second.grad is None
    torch.testing.assert_close(x.grad, torch.ones(8, 8) @ first)


def test_projection_that_needs_another_is_not_merged(dumped):
    def f(x, a, b):
        return F.linear(x, b, F.linear(x, a).sum(0))

    assert_as_accurate_as_eager(f, input_and_weights("cpu", [(16, 16)] * 3))
    assert matmuls(dumped("forward")) == 2


def test_weights_that_project_two_inputs():
    def f(x, q, k, v):
        keys, values, queries = (F.linear(x, weight) for weight in (k, v, q))
        memory = x.detach().flip(0)
        return (queries * keys).tanh() * values + F.linear(memory, k) * F.linear(memory, v)

    assert_as_accurate_as_eager(f, input_and_weights("cpu", [(16, 16)] * 4))


class AddsLoss(torch.autograd.Function):
    """Its derivative ignores its argument, as with the auxiliary losses of some models."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


def test_gradient_that_no_tangent_reaches_is_added():
    def f(x, gate, up):
        y = F.silu(F.linear(x, gate)) * F.linear(x, up)
        return AddsLoss.apply(y, x.square().sum().float())

    assert_as_accurate_as_eager(f, input_and_weights("cpu", [(16, 16)] * 3))


def head(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


def shifted_head(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)
    shifted = logits[:, :-1].float().flatten(0, 1)
    return F.cross_entropy(shifted, labels[:, 1:].flatten(), reduction="sum") / 64, logits


def head_inputs(device, dtype, counted, length=64):
    """Large enough for the rewrites on that device."""
    batch, width, classes = (128, 512, 20001) if device == "cuda" else (16, 16, 8201)
    new = Maker(device)
    labels = new.integers(classes, batch, length)
    labels[torch.rand(labels.shape, device=device) >= counted] = -100
    weight = torch.nn.Parameter(new(classes, width, dtype=dtype) / width)
    return [new(batch, length, width, dtype=dtype), weight, new(classes, dtype=dtype), labels]


def loss_of(function):
    return lambda *inputs: function(*inputs)[0]


@each_dtype
@pytest.mark.parametrize("function", [head, shifted_head])
def test_ignored_rows_are_not_multiplied(function, dtype, device, dumped):
    compiled = hotpass.compile(function)
    for counted, length in ((0.15, 64), (1, 37), (0.01, 50), (0.3, 50)):
        inputs = head_inputs(device, dtype, counted, length)
        assert_as_accurate_as_eager(loss_of(function), inputs, loss_of(compiled))
    assert re.search(r"\[min\([^\n]*ignored[^\n]* = matmul", dumped("backward-plan"))
    assert_as_accurate_as_eager(function, inputs, compiled)  # The logits have a gradient too.


@pytest.mark.parametrize("function", [head, shifted_head])
def test_nan_in_ignored_rows_reaches_the_gradients_as_in_eager(function, device, dumped):
    x, weight, bias, labels = inputs = head_inputs(device, torch.float32, counted=0.15)
    labels[:, 8:20] = -100
    x.detach()[:, 9:18] = torch.nan
    got, want = (
        torch.autograd.grad(f(*inputs)[0], (x, weight, bias))
        for f in (hotpass.compile(function), function)
    )
    torch.testing.assert_close(got, want, equal_nan=True)
    assert "ignored" in dumped("backward-plan")


def test_all_rows_ignored():
    x, weight, bias, labels = head_inputs("cpu", torch.float32, counted=0)
    hotpass.compile(shifted_head)(x, weight, bias, labels)[0].backward()
    assert not any(parameter.grad.any() for parameter in (x, weight, bias))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("width", [264, 1001])
def test_lengths_that_borrow_the_algorithms_of_their_neighbours(width):
    def integers(*sizes):
        return torch.randint(-1, 2, sizes, device="cuda").to(BF16)

    def f(x, weight, bias):
        return F.linear(x, weight, bias)

    compiled = hotpass.compile(f)
    for rows in (*range(2, 70), *range(70, 2500, 37), 1024, 1023, 1025):
        inputs = [integers(*s).requires_grad_() for s in ((rows, 896), (width, 896), (width,))]
        exact = [tensor.double() for tensor in inputs]
        tangent, y, expected = integers(rows, width), compiled(*inputs), f(*exact)
        assert torch.equal(y, expected.to(BF16))
        got, wanted = (
            torch.autograd.grad(y, inputs, tangent),
            torch.autograd.grad(expected, inputs, tangent.double()),
        )
        assert all(map(torch.equal, got, wanted))
