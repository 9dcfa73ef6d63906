"""Float8 tensors in the user's own code: conversions, copies and `_scaled_mm`."""

import pytest
import torch

import hotpass

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def assert_same_codes(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.stride() == expected.stride()
    is_nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), is_nan)
    assert torch.equal(actual.view(torch.uint8)[~is_nan], expected.view(torch.uint8)[~is_nan])


def check_conversions(device):
    # Each tie between two float8 numbers is a bfloat16. Its float32 neighbours come along.
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device) << 16
    floats = torch.cat([upper - 1, upper, upper + 1, upper[:5]]).view(torch.float32)
    codes = torch.arange(256, dtype=torch.uint8, device=device)

    def f(x, a, b):
        return x.to(E4M3), x.to(E5M2), x.to(E4M3).float(), x.to(E5M2).float(), a.float(), b.half()

    inputs = floats, codes.view(E4M3), codes.view(E5M2)
    actual, expected = hotpass.compile(f, dynamic=False)(*inputs), f(*inputs)
    for k in (0, 1):
        assert_same_codes(actual[k], expected[k])
    torch.testing.assert_close(actual[2:], expected[2:], rtol=0, atol=0, equal_nan=True)


def test_conversions_are_eagers(device, dumped):
    check_conversions(device)
    assert "aten." not in dumped("forward-plan")


def test_conversions_are_eagers_in_cuda(emulated_cuda):
    check_conversions("cpu")


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("number", [1e-3, 0.3, 464.0, 465.0, 61440.0, -float("inf")])
def test_constants_fold_as_eager_rounds(dtype, number):
    def f(x):
        return x + torch.full_like(x, number).to(dtype).float()

    x = torch.zeros(2)
    torch.testing.assert_close(hotpass.compile(f)(x), f(x), rtol=0, atol=0, equal_nan=True)


def test_arithmetic_raises_as_in_eager():
    x = torch.ones(4).to(E4M3)
    with pytest.raises(RuntimeError, match="not implemented"):
        hotpass.compile(lambda x: x.exp())(x)


def quantize(t, dtype):
    scale = torch.finfo(dtype).max / t.abs().amax().float()
    limit = torch.finfo(dtype).max
    return (t.float() * scale).clamp(-limit, limit).to(dtype), 1 / scale


@pytest.mark.parametrize(
    ("first", "out", "has_bias"), [(E4M3, torch.bfloat16, True), (E5M2, torch.float32, False)]
)
def test_scaled_mm_and_its_casts_leave_nothing_to_aten(device, dumped, first, out, has_bias):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")

    def f(x, w, bias):
        (a, a_scale), (b, b_scale) = quantize(x, first), quantize(w, E4M3)
        return torch._scaled_mm(a, b.t().contiguous().t(), a_scale, b_scale, bias, out_dtype=out)

    compiled = hotpass.compile(f)
    w = torch.randn(32, 48, device=device).bfloat16()
    bias = torch.randn(48, device=device, dtype=out) if has_bias else None
    for rows in (64, 37):
        x = torch.randn(rows, 32, device=device).bfloat16()
        torch.testing.assert_close(compiled(x, w, bias), f(x, w, bias), rtol=1.6e-2, atol=1e-2)
    plan = dumped("forward-plan")
    assert "scaled_matmul" in plan
    assert "aten." not in plan
