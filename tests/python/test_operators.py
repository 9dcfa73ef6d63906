"""That operators are generated, and are right where OpInfo's samples do not reach."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conformance import coverage
from conformance.compare import assert_matches, calls_left_to_torch, observe
from frontend import through_backend

import hotpass


def assert_like_eager(function, *inputs, **settings):
    """Returns the operators that were left to torch."""
    with calls_left_to_torch() as calls:
        got = observe(hotpass.compile(function, fullgraph=True, **settings), inputs)
    assert_matches(got, observe(function, inputs), lambda: observe(function, inputs, exact=True))
    return {call for call in calls if call.startswith("aten.")}


def assert_generated(function, *inputs, **settings):
    assert assert_like_eager(function, *inputs, **settings) == set()


def with_ties(*sizes, device):
    return torch.randint(3, sizes, device=device).float().requires_grad_()


def channels_last(*sizes, device):
    x = torch.randn(sizes, device=device).contiguous(memory_format=torch.channels_last)
    return x.requires_grad_()


def test_core_aten_has_rules_but_for_those_that_the_manual_names():
    manual = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    listed = manual.partition("operators without a rule are")[2].partition("Beyond the core")[0]
    left = {name.split(".")[1] for name in coverage.without_rule(coverage.core_operators())}
    assert left <= set(re.findall(r"`(\w+)`", listed))


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "dilated": lambda x: F.max_pool2d(x, (2, 3), 2, 1, 2, ceil_mode=True, return_indices=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "unpadded": lambda x: F.avg_pool2d(x, (3, 2), (1, 3), 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 13)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
    "global": lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
    "volume": lambda x: (F.avg_pool3d(x, 2), F.max_pool3d(x, 2, 1)),
    "patches": lambda x: F.fold(F.unfold(x, 3, 2, 1, 2), x.shape[2:], 3, 2, 1, 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_pooling(pool, dynamic, device):
    assert_generated(POOLS[pool], with_ties(2, 3, 10, 11, device=device), dynamic=dynamic)


def test_max_pooling_of_nan_and_infinity(device):
    x = torch.full((1, 1, 6, 6), -math.inf, device=device)
    x[0, 0, 3, 3] = x[0, 0, 3, 4] = math.nan
    assert_generated(POOLS["max"], x.requires_grad_())


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training, device):
    def norm(x, mean, variance, weight, bias):
        return F.batch_norm(x, mean, variance, weight, bias, training)

    statistics = [torch.rand(3, device=device) + 1 for _ in range(2)]
    parameters = [torch.randn(3, device=device, requires_grad=True) for _ in range(2)]
    assert_generated(norm, channels_last(4, 3, 5, 6, device=device), *statistics, *parameters)


def test_running_extremes(device):
    x = with_ties(3, 70, device=device).detach()
    x[1, 20] = x[1, 50] = math.nan
    assert_generated(lambda x: (x.cummax(1), x.cummin(0)), x.requires_grad_())


def test_a_running_product_passes_through_what_float32_cannot_hold():
    assert_generated(lambda x: x.cumprod(0), torch.tensor([1e30, 1e30, 1e-30, 1e-30]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_powers(dtype, device):
    base = torch.arange(-3, 4, dtype=dtype, device=device)[:, None]
    exponent = torch.tensor([-3, -2, 0, 1, 5, 64, 127], dtype=dtype, device=device)
    assert_generated(lambda a, b: (a**b, a**7), base, exponent)


def test_division_by_a_number_has_the_bits_of_eager(device):
    def f(x):
        return x / 49, x / 0.3, x / 1.7, x.div(49, rounding_mode="trunc"), x / len(x)

    x = torch.arange(4900.0, device=device)
    torch.testing.assert_close(hotpass.compile(f)(x), f(x), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [None, (), (1,), (257,)])
def test_truncating_16_bit_division_rounds_where_eager_does(shape, device):
    def f(x, divisor):
        return x.div(1.5 if divisor is None else divisor, rounding_mode="trunc")

    x = torch.arange(257, device=device).bfloat16()
    divisor = None if shape is None else x.new_full(shape, 1.5)
    assert torch.equal(hotpass.compile(f)(x, divisor), f(x, divisor))


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_filling_gets_its_gradient_once_from_each_place(compile, device):
    x, value = torch.ones(2, 5, device=device), torch.ones((), device=device, requires_grad=True)
    f = compile(lambda index: x.index_fill(1, index, value).sum())
    for index, places in (([0, 1, 1, 3], 6), ([4, 4, 4, 4], 2)):
        assert torch.autograd.grad(f(torch.tensor(index, device=device)), value)[0] == places


def test_lists_of_tensors(device):
    def update(weights, moments, gradients):
        total = torch.stack(torch._foreach_norm(gradients)).norm()
        gradients = torch._foreach_mul(gradients, 1 / total)
        torch._foreach_lerp_(moments, gradients, 0.1)
        scales = torch._foreach_add(torch._foreach_sqrt(torch._foreach_abs(moments)), [1e-3, 1.0])
        torch._foreach_addcdiv_(weights, moments, scales, -0.5)
        return torch._foreach_sub(weights, gradients, alpha=2)

    lists = [[torch.randn(size, device=device) for size in ((3, 4), (5,))] for _ in range(3)]
    assert_generated(update, *lists)


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: torch._foreach_mul_([a, b, a], 3.0),
        lambda a, b: torch._foreach_mul_((a, a), b[0]),
        lambda a, b: torch._foreach_add_([a, b], [b, a], alpha=2),
        lambda a, b: torch._foreach_add_([a[1:], a[:-1]], [1.0, 2.0]),
        lambda a, b: torch._foreach_addcmul_([a, a], [b, b], [b, a], value=0.5),
        lambda a, b: torch.ops.aten._foreach_neg_([a, a, b]),
    ],
)
def test_write_into_a_list_goes_in_order(write):
    got, want = ([torch.arange(4.0), torch.arange(5.0, 9)] for _ in range(2))
    torch.testing.assert_close(hotpass.compile(write)(*got), write(*want))
    torch.testing.assert_close(got, want)


def test_bits_of_floats(device):
    def truncated(x):
        return ((x * 2).view(torch.int32) & -65536).view(torch.float32) + 1

    assert_generated(truncated, torch.randn(5, 7, device=device))


def test_a_returned_view_of_another_dtype_shares_memory(device):
    def both(x):
        y = x.clone()
        return y, y.view(torch.int32)[1:]

    x = torch.ones(4, device=device)
    y, bits = hotpass.compile(both)(x)
    bits.zero_()
    assert (x.tolist(), y.tolist()) == ([1, 1, 1, 1], [1, 0, 0, 0])


def test_masked_scatter_with_too_few_values_fails():
    scatter = hotpass.compile(torch.masked_scatter)
    with pytest.raises(IndexError, match="masked_scatter"):
        scatter(torch.zeros(4), torch.ones(4, dtype=torch.bool), torch.ones(3))


def test_views_at_places_read_from_data(device):
    def pieces(x, places):
        start, end = places.tolist()
        return (x * 2)[start:end][:, 1:].sin(), x[end] + 1, *x.tensor_split(places)

    assert_like_eager(pieces, with_ties(6, 3, device=device), torch.tensor([1, 4]))


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x.roll((1, 2), (1, 3)),
        lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
        lambda x: F.logsigmoid(x),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: torch.logaddexp(x[:, :, :1].contiguous(), x),
    ],
    ids=["roll", "pad", "logsigmoid", "shuffle", "logaddexp"],
)
def test_strides_that_fake_tensors_get_wrong(operator, device):
    assert_generated(operator, channels_last(2, 4, 3, 5, device=device))


def test_padded_average_pool_has_the_gradient_that_eager_gives_on_a_cpu(device):
    def pool(x):
        return F.avg_pool2d(x, 3, 1, 1, ceil_mode=True, divisor_override=2).square().sum()

    x = channels_last(2, 3, 9, 9, device=device).detach().requires_grad_()
    on_cpu = x.detach().cpu().requires_grad_()
    got, want = torch.autograd.grad([hotpass.compile(pool)(x), pool(on_cpu)], [x, on_cpu])
    torch.testing.assert_close(got.cpu(), want)


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize(("shape", "dim"), [((9,), 0), ((3, 4), None), ((3, 4, 2), -2)])
def test_unique_gives_the_types_of_eager(unique, shape, dim, device):
    def f(x):
        values, inverse, counts = unique(x, return_inverse=True, return_counts=True, dim=dim)
        return values, inverse * 2, counts + 1

    x = torch.randint(2, shape, device=device).float()
    torch.testing.assert_close(hotpass.compile(f, fullgraph=True)(x), f(x), check_stride=True)


def test_complex_multiplication_as_rotary_embeddings_use_it(device):
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns.view(1, 5, 1, 4)).flatten(3)

    x = torch.randn(2, 5, 3, 8, device=device, requires_grad=True)
    turns = torch.randn(5, 4, device=device, dtype=torch.complex64)
    assert assert_like_eager(rotate, x, turns) == {"aten.view_as_real.default"}


def test_stack_of_many_pieces(device):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    assert_generated(lambda x: torch.stack([x * k for k in range(37)], 1), x)


def test_fused_multiply_add(device):
    from torch._inductor.inductor_prims import fma

    assert_generated(fma, *torch.randn(3, 7, device=device))
