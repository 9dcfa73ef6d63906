"""Attention that is written out as two products around a softmax."""

import math

import pytest
import torch
import torch.nn.functional as F
from programs import BF16, Maker, assert_as_accurate_as_eager, results_and_gradients

import hotpass


def causal(q):
    return torch.ones(q.size(-2), q.size(-2), dtype=torch.bool, device=q.device).tril()


def plain(q, k, v, keys):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v


def filled(q, k, v, keys):
    scores = (q @ k.mT * 0.125).masked_fill(~causal(q), -math.inf)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(v.dtype) @ v


def added(q, k, v, keys):
    lowest = torch.tensor(torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    return (q @ k.mT * 0.125 + torch.where(causal(q), 0, lowest)).softmax(-1) @ v


def padded(q, k, v, keys):
    scores = torch.einsum("bhqd,bhkd->bhqk", q * 0.125, k)
    return scores.masked_fill(keys[:, None, None] == 0, -1e9).softmax(-1) @ v


def flat(q, k, v, keys):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.where(causal(q), torch.bmm(q, k.mT) / 8, -1e9).softmax(2), v)


def inputs(device, dtype=torch.float32):
    keys = torch.arange(45, device=device) < torch.tensor([[45], [0], [20]], device=device)
    return [*(Maker(device)(3, 2, 45, 64, dtype=dtype) for _ in range(3)), keys]


@pytest.mark.parametrize("function", [plain, filled, added, padded, flat])
def test_becomes_one_kernel(function, device, dumped):
    dtype = BF16 if device == "cuda" else torch.float32
    assert_as_accurate_as_eager(function, inputs(device, dtype))
    for half in ("forward", "backward"):
        assert "attention" in dumped(half).replace(__name__, "")
        assert "matmul(" not in dumped(half)


def test_query_that_sees_nothing_is_nan_as_in_eager():
    def f(q, k, v, keys):
        return (q @ k.mT / 8).masked_fill(~keys[:, None, None], -math.inf).softmax(-1) @ v

    given = inputs("cpu")
    got, want = (results_and_gradients(g, given) for g in (hotpass.compile(f), f))
    assert want[0][1].isnan().all()
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("length", [45, 300])
@pytest.mark.parametrize("spelling", ["added", "subtracted", "selected"])
def test_left_padding_under_a_finite_causal_mask(length, spelling):
    """A padded query has only the lowest scores, so it weighs later keys too."""
    lowest = torch.finfo(torch.float32).min

    def f(q, k, v, keys):
        padding = (1 - keys.float()) * lowest
        scores = q @ k.mT / 4
        if spelling == "added":
            return (torch.where(causal(q), scores, lowest) + padding).softmax(-1) @ v
        scores = (
            torch.where(keys, scores, padding) if spelling == "selected" else scores - padding.abs()
        )
        return torch.where(causal(q), scores, lowest).softmax(-1) @ v

    keys = torch.arange(length) >= torch.tensor([5, 0]).view(2, 1, 1, 1)
    given = [*(Maker("cpu")(2, 2, length, 16) for _ in range(3)), keys]
    torch.testing.assert_close(*(results_and_gradients(g, given) for g in (hotpass.compile(f), f)))


def test_bias_that_hides_all_of_a_heads_earlier_keys_under_a_finite_causal_mask():
    lowest = torch.finfo(torch.float32).min

    def f(q, k, v, hidden):
        bias = hidden * lowest
        return torch.where(causal(q), q @ k.mT / 4 + bias, lowest).softmax(-1) @ v

    hidden = torch.arange(300) < torch.tensor([0, 5]).view(1, 2, 1, 1)
    given = [*(Maker("cpu")(2, 2, 300, 16) for _ in range(3)), hidden]
    torch.testing.assert_close(*(results_and_gradients(g, given) for g in (hotpass.compile(f), f)))


@pytest.mark.parametrize("function", [plain, filled])
def test_float64_keeps_its_precision(function):
    given = inputs("cpu", torch.float64)
    got, want = (results_and_gradients(g, given) for g in (hotpass.compile(function), function))
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-12)


def test_fixed_queries_that_another_matmul_reads():
    q = torch.randn(2, 40, 16)

    def f(k, v, other):
        fixed = q.to(k.dtype)
        return torch.bmm(torch.bmm(fixed, k).softmax(-1), v), torch.bmm(fixed, other)

    given = [Maker("cpu")(2, *sizes) for sizes in ((16, 40), (40, 16), (16, 50))]
    assert_as_accurate_as_eager(f, given)


def test_biases_from_matmuls_that_a_later_pass_merges(device, dumped):
    def f(q, k, v, x, rows, columns):
        scores = (q @ k.mT / 4).unflatten(-1, (8, 8))
        scores = scores + (x @ rows)[:, :, None] + (x @ columns)[:, None, :]
        return scores.flatten(-2).softmax(-1) @ v

    sizes = [(2, 2, 64, 16)] * 3 + [(64, 16), (16, 8), (16, 8)]
    given = [
        Maker(device)(*each, dtype=BF16 if device == "cuda" else torch.float32) for each in sizes
    ]
    assert_as_accurate_as_eager(f, given, hotpass.compile(f, dynamic=False))
    assert "= attention(" in dumped("forward")


def test_padding_may_hold_nans():
    q, k, v, keys = inputs("cpu")
    k = k.masked_fill(~keys[:, None, :, None], math.nan)
    torch.testing.assert_close(hotpass.compile(padded)(q, k, v, keys), padded(q, k, v, keys))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("reach", [5, None])
def test_key_that_is_not_finite_spoils_only_the_queries_that_see_it(bad, reach, device, dumped):
    def f(q, k, v):
        seen = causal(q) if reach is None else causal(q).triu(-reach)
        return (q @ k.mT / 8).masked_fill(~seen, -math.inf).softmax(-1) @ v

    q, k, v = (x.detach() for x in inputs(device)[:3])
    k[1, 0, 20] = bad
    want = f(q, k, v)
    assert 0 < want.isnan().any(-1).sum() <= 25
    torch.testing.assert_close(hotpass.compile(f)(q, k, v), want, equal_nan=True)
    assert "attention" in dumped("forward-plan")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def weights_returned(q, k, v, keys):
    weights = (q @ k.mT / 8).softmax(-1)
    return weights @ v, weights


def own_derivative(q, k, v, keys):
    return Reversed.apply(q @ k.mT / 8).softmax(-1) @ v


def learned_bias(q, k, v, keys):
    return (q @ k.mT / 8 + v[..., :45]).softmax(-1) @ v


def down_columns(q, k, v, keys):
    return (q @ k.mT / 8).softmax(-2) @ v


def soft_mask(q, k, v, keys):
    return (q @ k.mT / 8).masked_fill(~causal(q), -2.0).softmax(-1) @ v


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.05, 0.05) + 0.01


def derivative_that_is_not_linear(q, k, v, keys):
    return Clipped.apply(q @ k.mT / 8).masked_fill(~causal(q), -math.inf).softmax(-1) @ v


def shared_bias(q, k, v, keys):
    """Two layers add their gradients of the bias before it is summed over the batch."""
    bias = (v[0, :, :, :45] + torch.where(keys, 0, -1e30)[:, None, None]).to(q.dtype)
    return (((q @ k.mT / 8 + bias).softmax(-1) @ v) @ q.mT / 8 + bias).softmax(-1) @ k


def bias_by_window(q, k, v, keys):
    scores = (q @ k.mT / 8 + k[0, :, :, :45]).view(1, 3, 2, 45, 45) + keys[:, None, None] * -100.0
    return scores.view(3, 2, 45, 45).softmax(-1).to(v.dtype) @ v


def bias_added_by_the_matmul(q, k, v, keys):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(v[:, :1, :45], q, k.mT, beta=0.5, alpha=0.125).softmax(-1) @ v


def narrow_values(q, k, v, keys):
    return (q @ k.mT / -8).softmax(-1) @ v[..., :16]


def scores_returned(q, k, v, keys):
    scores = q @ k.mT / 8
    return scores.softmax(-1) @ v, scores


def normalized_scores(q, k, v, keys):
    scores = q @ k.mT
    return (scores / scores.std(-1, keepdim=True)).softmax(-1) @ v


def mixed_heads(q, k, v, keys):
    scores = q @ k.mT / 8
    return (scores + scores.flip(1)).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [
        own_derivative,
        derivative_that_is_not_linear,
        learned_bias,
        soft_mask,
        shared_bias,
        bias_by_window,
        bias_added_by_the_matmul,
        narrow_values,
    ],
)
def test_any_function_of_one_score_goes_into_the_kernel(function, device, dumped):
    assert_as_accurate_as_eager(
        function, inputs(device, BF16 if device == "cuda" else torch.float32)
    )
    assert "matmul(" not in dumped("forward")
    assert ("matmul(" in dumped("backward")) == (function is derivative_that_is_not_linear)


@pytest.mark.parametrize(
    "function", [weights_returned, scores_returned, down_columns, normalized_scores, mixed_heads]
)
def test_what_only_looks_like_it_is_left_alone(function, dumped):
    assert_as_accurate_as_eager(function, inputs("cpu"))
    assert "matmul(" in dumped("forward")


def test_dropout_is_the_same_in_both_directions(device, dumped):
    def f(q, k, v):
        return F.dropout((q @ k.mT / 8).softmax(-1), 0.5) @ v

    q, k, v, _ = inputs(device, BF16)
    y = hotpass.compile(f)(q, k, v)
    (gradient,) = torch.autograd.grad(y, v, y)
    # The output is linear in v, so this holds for whatever mask, if backward has the same.
    assert (gradient.float() * v).sum().item() == pytest.approx(
        y.float().square().sum().item(), 0.02
    )
    assert "matmul(" not in dumped("forward")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("dtype", "width", "allows_tf32", "stays"),
    [(BF16, 512, False, True), (torch.float32, 64, True, True), (torch.float32, 64, False, False)],
)
def test_few_scores_stay_with_faster_matmuls(dtype, width, allows_tf32, stays, dumped, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allows_tf32)
    hotpass.compile(plain)(*(Maker("cuda")(2, 2, 45, width, dtype=dtype) for _ in range(3)), None)
    assert ("matmul(" in dumped("forward")) == stays


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_more_matrices_than_a_grid_has_rows(dtype):
    given = [Maker("cuda")(66_000, 32, 16, dtype=dtype) for _ in range(3)]
    assert_as_accurate_as_eager(lambda q, k, v: plain(q, k, v, None), given)
