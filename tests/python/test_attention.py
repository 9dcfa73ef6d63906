"""Attention keeps eager's results whichever executor its mask leads to."""

import re

import pytest
import torch
import torch.nn.functional as F
from programs import Maker, assert_as_accurate_as_eager
from torch.nn.attention import SDPBackend, sdpa_kernel

import hotpass
from hotpass._runtime import attention_libraries, host


def positions(q):
    at = torch.arange(q.size(2), device=q.device)
    return at[:, None], at[None, :]


def absent(q, marks):
    return None


def causal(q, marks):
    query, key = positions(q)
    return key <= query


def additive_causal(q, marks):
    query, key = positions(q)
    return q.new_zeros(q.size(2), q.size(2)).masked_fill(key > query, -torch.inf)


def sliding_window(q, marks):
    query, key = positions(q)
    return (key <= query) & (key > query - 40)


def key_padding(q, marks):
    return (marks > 3)[:, None, None, :].expand(-1, 1, q.size(2), -1)


def causal_with_padding(q, marks):
    return causal(q, marks) & key_padding(q, marks)


def packed_documents(q, marks):
    ids = (marks == 0).cumsum(-1)
    return causal(q, marks) & (ids[:, None, :, None] == ids[:, None, None, :])


def ids_that_come_back(q, marks):
    return (marks % 3)[:, None, :, None] == (marks % 3)[:, None, None, :]


def shifted_causal(q, marks):
    query, key = positions(q)
    return key <= query + 1


MASKS = [absent, causal, additive_causal, sliding_window, key_padding, causal_with_padding]
MASKS += [packed_documents, ids_that_come_back, shifted_causal]


def check(device, mask, dtype, width, key_heads, lengths=(150, 77)):
    def f(q, k, v, marks):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask(q, marks), enable_gqa=key_heads < 4)

    compiled, new = hotpass.compile(f), Maker(device)
    for length in lengths:
        marks = new.integers(30, 2, length)
        marks[:, 0] = 9  # so that every query sees a key
        heads = [new(2, length, count, width, dtype=dtype) for count in (4, key_heads, key_heads)]
        assert_as_accurate_as_eager(f, [*heads, marks], compiled)


@pytest.mark.parametrize("mask", MASKS)
def test_mask_with_grouped_heads(mask, device):
    check(device, mask, torch.bfloat16 if device == "cuda" else torch.float32, 64, 2)


@pytest.mark.parametrize(
    ("mask", "dtype", "width", "key_heads"),
    [
        (causal, torch.float16, 32, 1),
        (causal_with_padding, torch.float32, 24, 4),
        (key_padding, torch.float16, 128, 4),
    ],
)
def test_other_dtypes_and_widths(mask, dtype, width, key_heads, device):
    check(device, mask, dtype, width, key_heads)


@pytest.mark.parametrize("mask", [causal_with_padding, sliding_window, packed_documents])
def test_more_keys_than_one_tile_of_the_cpu_holds(mask):
    check("cpu", mask, torch.float32, 8, 1, lengths=(1100, 513))


def side_by_side(x):
    return [part.unflatten(-1, (4, 64)) for part in x.chunk(3, -1)]


def keys_first(x):
    k, q, v = side_by_side(x)
    return q, k, v


def head_by_head(x):
    return x.unflatten(-1, (4, 3 * 64)).chunk(3, -1)


def fewer_key_heads(x):
    return x.unflatten(-1, (12, 64)).split([8, 2, 2], 2)


def keys_as_values(x):
    q, k, _ = side_by_side(x)
    return q, k, k


def scaled_queries(x):
    q, k, v = side_by_side(x)
    return q * 2, k, v


@pytest.mark.parametrize(
    ("cut", "buffers"),
    [
        (side_by_side, 1),
        (keys_first, 1),
        (head_by_head, 1),
        (fewer_key_heads, 3),
        (keys_as_values, 3),
        (scaled_queries, 3),
    ],
)
def test_gradients_of_one_projection_are_written_side_by_side(cut, buffers, device, dumped):
    def f(x, weight):
        q, k, v = (part.transpose(1, 2) for part in cut(x @ weight))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compiled, new = hotpass.compile(f), Maker(device)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    for length in (150, 77):
        weight = torch.nn.Parameter(new(32, 768, dtype=dtype) / 6)
        assert_as_accurate_as_eager(f, [new(2, length, 32, dtype=dtype), weight], compiled)
    if device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        (results,) = re.findall(r"(.*) = attention_backward", dumped("backward"))
        assert results.count("%") == buffers


def test_query_that_sees_no_key_and_query_that_sees_a_nan(device):
    def f(q, k, v, marks):
        return F.scaled_dot_product_attention(q, k, v, causal_with_padding(q, marks))

    new, dtype = Maker(device), torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v = (new(2, 2, 90, 64, dtype=dtype) for _ in range(3))
    marks = torch.full((2, 90), 9, device=device)
    marks[0, :80] = 0
    k.data[1, :, 40] = torch.nan
    out = hotpass.compile(f)(q, k, v, marks)
    gradients = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    assert not any(x[0, :, :80].any() for x in (out, *gradients))
    assert out[0].isfinite().all()
    assert out[1, :, 40:].isnan().all()


def test_one_head_of_keys_is_broadcast_by_our_kernel(dumped):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=True)

    compiled, new = hotpass.compile(f), Maker("cpu")
    inputs = [new(2, 50, 4, 8), new(2, 1, 50, 8), new(2, 1, 50, 8)]
    assert_as_accurate_as_eager(f, inputs, compiled)
    assert compiled(*inputs).stride() == f(*inputs).stride()
    assert re.findall(r"= (attention|matmul|aten\S*)\(", dumped("forward")) == ["attention"]


def test_scale_that_changes_keeps_our_kernel(dumped):
    def f(q, scale):
        return F.scaled_dot_product_attention(q, q, q, scale=scale)

    compiled, q = hotpass.compile(f), Maker("cpu")(1, 2, 20, 16)
    for scale in (0.1, 0.2, 0.3):
        torch.testing.assert_close(compiled(q, scale), f(q, scale))
    assert "_scaled_dot_product" not in dumped("forward")


def test_huge_scores_pick_one_key():
    q, k, v = (Maker("cpu")(1, 1, 200, 80) for _ in range(3))
    arguments = 1e5 * q, 1e5 * k, v
    got = hotpass.compile(F.scaled_dot_product_attention)(*arguments)
    torch.testing.assert_close(got, v[:, :, (q @ k.mT).argmax(-1).flatten()])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("winner", [1, 2])
def test_library_that_wins_the_timing_gives_the_same(winner, monkeypatch):
    took = []

    def attend(*arguments):
        took.append(attention_libraries.attend(*arguments))
        return took[-1]

    monkeypatch.setitem(host._RUNTIME, "attend", attend)
    monkeypatch.setitem(host._RUNTIME, "recall", lambda device, question: winner)

    def f(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compiled, new = hotpass.compile(f), Maker("cuda")
    for _ in range(4):
        inputs = [new(2, 2048, count, 256, dtype=torch.bfloat16) for count in (8, 2, 2)]
        assert_as_accurate_as_eager(f, inputs, compiled)
    assert took == [True] * 4  # the last two forwards and backwards


def test_values_with_much_in_common_keep_the_gradients_accurate(emulated_cuda):
    """As in a trained T5, whose biased attention eager computes in float32."""
    new = Maker("cpu")
    q, k, v, bias = (new(1, 1, 64, 64, dtype=torch.bfloat16) for _ in range(4))
    k.data += 8
    v.data += 64
    inputs, tangent = (q, k, v, bias), torch.randn_like(q)
    (got,) = torch.autograd.grad(
        hotpass.compile(F.scaled_dot_product_attention)(*inputs), bias, tangent
    )
    exact = F.scaled_dot_product_attention(*(x.double() for x in inputs))
    (want,) = torch.autograd.grad(exact, bias, tangent.double())
    assert (got - want).norm() < 0.01 * want.norm()


def test_result_is_laid_out_as_in_eager(device):
    inputs = [Maker(device)(2, 4, 64, 32) for _ in range(3)]
    got = hotpass.compile(F.scaled_dot_product_attention)(*inputs)
    assert got.stride() == F.scaled_dot_product_attention(*inputs).stride()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_back_end_that_is_switched_off_is_not_used(dumped):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        inputs = [Maker("cuda")(2, 4, 64, 32) for _ in range(3)]
        hotpass.compile(F.scaled_dot_product_attention)(*inputs)
    assert "efficient_attention" not in dumped("forward")
