"""Hand-written attention is fused whatever the order of its axes, and with the usual idioms."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from programs import BF16, Maker, assert_as_accurate_as_eager, results_and_gradients

import hotpass


def assert_is_fused(dumped):
    assert "= attention(" in dumped("forward")
    assert "matmul(" not in dumped("forward") + dumped("backward")


@pytest.mark.parametrize("seed", range(24))
def test_einsums_with_their_axes_in_any_order(seed, device, dumped):
    """The heads `g` share their keys. Equal sizes would hide a mix-up of axes from any check."""
    rng = random.Random(seed)
    sizes = {"b": rng.choice([1, 2]), "h": rng.choice([1, 2]), "g": 2, "d": 16, "k": 40}
    sizes["q"] = rng.choice([40, 40, 33])
    lines = "bh" + rng.choice(["", "g"])
    query, key, value, scores, output = (
        "".join(rng.sample(axes, len(axes)))
        for axes in (lines + "qd", "bhkd", "bhkd", lines + "qk", lines + "qd")
    )
    first, second = rng.choice([1, -1]), rng.choice([1, -1])

    def einsum(order, result, *operands):
        axes, tensors = zip(*operands[::order], strict=True)
        return torch.einsum(f"{','.join(axes)}->{result}", *tensors)

    def f(q, k, v, bias):
        logits = einsum(first, scores, (query, q), (key, k)) / 4 + bias
        return einsum(second, output, (scores, logits.softmax(scores.index("k"))), (value, v))

    new, dtype = Maker(device), BF16 if device == "cuda" else torch.float32
    inputs = [new(*(sizes[a] for a in axes), dtype=dtype) for axes in (query, key, value)]
    inputs.append(new(*(1 if a == "b" else sizes[a] for a in scores), dtype=dtype))
    # An input's first axis is dynamic, and a kernel needs a fixed width and number of heads.
    is_fixed = any(axes[0] in "dg" for axes in (query, key, value, scores))
    assert_as_accurate_as_eager(f, inputs, hotpass.compile(f, dynamic=False if is_fixed else None))
    assert_is_fused(dumped)


def heads(device="cpu"):
    dtype = BF16 if device == "cuda" else torch.float32
    return [Maker(device)(2, 2, 40, 16, dtype=dtype) for _ in range(3)]


def future(q):
    return torch.ones(q.size(2), q.size(2), dtype=torch.bool, device=q.device).triu(-2)


def channels_first(q, k, v):
    q, k, v = (x.flatten(0, 1).mT for x in (q, k, v))
    return torch.bmm(v, (torch.bmm(q.mT, k) / 4).softmax(2).permute(0, 2, 1))


def by_columns(q, k, v):
    return v.mT @ (k @ q.mT / 4).softmax(-2)


def less_the_largest(q, k, v):
    scores = q @ k.mT / 4
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1) @ v


def less_the_detached_largest(q, k, v):
    scores = q @ k.mT / 4
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def less_the_largest_of_the_detached(q, k, v):
    scores = q @ k.mT / 4
    return (scores - scores.detach().max(-1, keepdim=True).values).softmax(-1) @ v


def sink_first(q, k, v):
    scores = torch.cat([v[..., :1], q @ k.mT / 4], -1)
    return scores.softmax(-1)[..., 1:] @ v


def sink_and_shift(q, k, v):
    scores = torch.cat([q @ k.mT / 4, v[..., :1]], -1)
    return (scores - scores.amax(-1).unsqueeze(-1)).softmax(-1)[..., :-1] @ v


def two_with_the_same_keys_and_values(q, k, v):
    q, k, v = q.flatten(0, 1), k.flatten(0, 1).mT, v.flatten(0, 1)
    return tuple(torch.bmm(torch.bmm(x / 4, k).softmax(-1), v) for x in (q, q.sin()))


def zeroed(q, k, v):
    """The first three queries see no key."""
    weights = (q @ k.mT / 4).masked_fill(future(q), -math.inf).softmax(-1)
    return weights.masked_fill(future(q), 0.0) @ v


def zeroed_after_a_finite_mask(q, k, v):
    hidden = future(q)
    weights = (q @ k.mT / 4).masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1)
    return weights.masked_fill(hidden, 0) @ v


@pytest.mark.parametrize(
    "function",
    [
        channels_first,
        by_columns,
        less_the_largest,
        less_the_detached_largest,
        less_the_largest_of_the_detached,
        sink_first,
        sink_and_shift,
        two_with_the_same_keys_and_values,
        zeroed,
        zeroed_after_a_finite_mask,
    ],
)
def test_idiom(function, device, dumped):
    assert_as_accurate_as_eager(function, heads(device))
    assert_is_fused(dumped)


def test_zeroed_weights_with_a_shifted_matmul_for_a_bias(dumped):
    """The bias is as large as the scores, so our kernel would save no memory."""

    def f(q, k, v):
        relative = F.pad(q @ v.mT, (1, 0)).view(-1, 2, 41, 40)[:, :, 1:]
        scores = ((q @ k.mT + relative) / 4).masked_fill(future(q), torch.finfo(q.dtype).min)
        return scores.softmax(-1).masked_fill(future(q), 0.0) @ v

    assert_as_accurate_as_eager(f, heads())
    assert "= attention(" not in dumped("forward")


def test_keys_that_all_heads_share_are_not_repeated(dumped):
    def f(q, k, v):
        scores = torch.einsum("bqhd,bkd->bhqk", q, k).masked_fill(
            future(q.transpose(1, 2)).mT, -1e30
        )
        return torch.einsum("bhqk,bkd->bqhd", scores.softmax(-1), v)

    compiled, new = hotpass.compile(f), Maker("cpu")
    for batch, length in [(2, 40), (5, 33)]:
        inputs = [new(batch, length, 3, 16), new(batch, length, 16), new(batch, length, 16)]
        assert_as_accurate_as_eager(f, inputs, compiled)
    keys = re.search(r"= attention\(%\w+, (%\w+),", dumped("forward"))[1]
    assert re.search(rf"{keys}: f32\[\w+, 1, ", dumped("forward"))


class TransposedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mT


def transposed_weights(q, k, v):
    return (q @ k.mT / 4).softmax(-1).mT @ v


def transposed_gradient(q, k, v):
    return TransposedGradient.apply((q @ k.mT / 4).softmax(-1)) @ v


def transposed_scores(q, k, v):
    return (q @ k.mT / 4).mT.softmax(-1) @ v


def symmetric_scores(q, k, v):
    scores = q @ k.mT / 4
    return (scores + scores.mT).softmax(-1) @ v


def heads_for_batch(q, k, v):
    return (q @ k.mT / 4).softmax(-1).transpose(0, 1) @ v


def over_heads(q, k, v):
    return (q @ k.mT / 4).softmax(1) @ v


def less_the_largest_of_a_column(q, k, v):
    scores = q @ k.mT / 4
    return (scores - scores.amax(-1, keepdim=True).mT).softmax(-1) @ v


def largest_returned(q, k, v):
    scores = q @ k.mT / 4
    largest = scores.amax(-1, keepdim=True)
    return (scores - largest).softmax(-1) @ v, largest


def key_cut_off_for_the_sink(q, k, v):
    return torch.cat([v[..., :1], q @ k.mT / 4], -1).softmax(-1)[..., :-1] @ v


def zeroed_with_a_second_finite_mask(q, k, v):
    lowest = torch.finfo(q.dtype).min
    scores = (q @ k.mT / 4).masked_fill(torch.arange(40) < 5, lowest).masked_fill(future(q), lowest)
    return scores.softmax(-1).masked_fill(future(q), 0.0) @ v


def row_cut_off_for_the_sink(q, k, v):
    weights = torch.cat([v[..., :1], q @ k.mT / 4], -1).softmax(-1)
    return weights.view(-1, 2, 41, 40)[:, :, 1:] @ v


def less_the_largest_down_a_column(q, k, v):
    scores = q @ k.mT / 4
    return (scores - scores.amax(-2).unsqueeze(-2)).softmax(-1) @ v


def zeroed_elsewhere(q, k, v):
    weights = (q @ k.mT / 4).masked_fill(future(q), -1e30).softmax(-1)
    return weights.masked_fill(future(q).mT, 0.0) @ v


def zeroed_after_a_mask_that_scores_overcome(q, k, v):
    return (q @ k.mT).masked_fill(future(q), -3.0).softmax(-1).masked_fill(future(q), 0.0) @ v


def zeroed_with_a_second_mask(q, k, v):
    """Its first four queries see no key, and the last of them gives NaN."""
    scores = q @ k.mT / 4 + torch.where(torch.arange(40) == 0, -math.inf, 0)
    return scores.masked_fill(future(q), -math.inf).softmax(-1).masked_fill(future(q), 0.0) @ v


@pytest.mark.parametrize(
    "function",
    [
        transposed_weights,
        transposed_gradient,
        transposed_scores,
        symmetric_scores,
        heads_for_batch,
        over_heads,
        less_the_largest_of_a_column,
        largest_returned,
        key_cut_off_for_the_sink,
        zeroed_with_a_second_finite_mask,
        row_cut_off_for_the_sink,
        less_the_largest_down_a_column,
        zeroed_elsewhere,
        zeroed_after_a_mask_that_scores_overcome,
        zeroed_with_a_second_mask,
    ],
)
def test_near_miss_keeps_its_own_result(function):
    inputs = heads()
    got, want = (results_and_gradients(f, inputs) for f in (hotpass.compile(function), function))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("scores", ["bhqk", "bqhk"])
def test_dropout_can_be_rerun_in_any_order_of_the_axes(scores, dumped):
    def f(q, k, v):
        weights = F.dropout(torch.einsum(f"bhqd,bhkd->{scores}", q, k).softmax(-1), 0.3)
        return torch.einsum(f"{scores},bhkd->bqhd", weights, v)

    inputs = heads()
    loss = hotpass.compile(f)(*inputs).square().sum()
    ours = torch.autograd.grad(loss, inputs, retain_graph=True)
    eager = torch.autograd.grad(loss, inputs, create_graph=True)
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
    eager[0].square().sum().backward()  # which raises unless the graph has been rerun
    assert ("= attention(" in dumped("forward")) == (scores == "bhqk")
