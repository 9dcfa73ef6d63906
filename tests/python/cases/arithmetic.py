"""What tensor compilers get wrong about dtypes, rounding and special values."""

import torch
import torch.nn as nn
import torch.nn.functional as F


def arg_reductions_report_logical_positions(compile, device):
    """argmax and max indices count in logical order whatever the memory order of their operands."""

    def fn(wide, a, b):
        return (wide.t() * 3).argmax(), wide.t().contiguous().argmin(), (a - b).max(1).indices

    wide = torch.rand(5, 9, device=device)
    wide[1, 6], wide[3, 2] = 4.0, -4.0
    return compile(fn)(
        wide, torch.randn(16, 16, device=device).t(), torch.randn(16, 16, device=device)
    )


def narrow_integers_wrap_between_fused_ops(compile, device):
    """8-bit sums and products wrap before a later widening cast or comparison."""

    def fn(u, s):
        return (u + u).float(), (u - 200) > 100, (s * s).long(), (-u).int()

    u = torch.randint(0, 256, (70,), dtype=torch.uint8, device=device)
    s = torch.randint(-128, 128, (70,), dtype=torch.int8, device=device)
    return compile(fn)(u, s)


def result_dtypes_follow_eager_promotion(compile, device):
    """Mixed-dtype operands, 0-d operands and byte masks give eager's result dtype."""

    def fn(half, single, byte, zero_d):
        return {
            "half_by_0d": half * zero_d,
            "half_by_single": half * single,
            "byte_true_divide": byte / 2,
            "byte_clamp_float": byte.clamp(min=0.5),
            "byte_sum": byte.sum(0),
            "byte_any": byte.any(1),
            "ldexp": torch.ldexp(half, single),
        }

    half = torch.randn(4, 5, device=device).half()
    single = torch.randint(-2, 3, (4, 5), device=device).float()
    byte = torch.randint(0, 3, (4, 5), dtype=torch.uint8, device=device)
    return compile(fn)(half, single, byte, torch.tensor(1.5, dtype=torch.float64, device=device))


def explicit_downcast_rounds_and_overflows(compile, device):
    """A cast to 16 bits and back, written by the user, really rounds and really overflows."""

    def fn(master, large):
        residual = master - master.bfloat16().float()
        return residual * 256, large.half().float().isinf()

    large = torch.tensor([1.0, 6.5e4, 6.6e4, -1e6] * 9, device=device)
    return compile(fn)(torch.randn(36, device=device), large)


def bf16_value_equals_its_own_maximum(compile, device):
    """A bf16 intermediate has one value for all its readers, so each row matches its own
    maximum."""

    def fn(logits):
        tempered = logits * 0.3
        peak = tempered.amax(-1, keepdim=True)
        return peak, (tempered == peak).any(-1)

    x = torch.randn(12, 200, device=device).bfloat16().requires_grad_()
    peak, found = compile(fn)(x)
    peak.sum().backward()
    return found, x.grad.isfinite().all(), x.grad.float().sum(-1).bfloat16()


def arg_reductions_pick_first_tie_and_first_nan(compile, device):
    """argmax and argmin choose the first of equal extremes, and the first NaN when there is one."""
    x = torch.randint(0, 3, (5, 131), device=device).float()
    x[1, 77] = x[1, 130] = x[2, 130] = float("nan")
    x[3] = float("-inf")
    x[4] = float("inf")
    return compile(lambda t: (t.argmax(1), t.argmin(1), t.argmax(0)))(x)


def nan_survives_min_max_and_clamp(compile, device):
    """NaN in either operand passes through elementwise and reducing min, max, clamp and relu."""

    def fn(a, b):
        return (
            a.maximum(b),
            a.minimum(b),
            a.clamp(-0.5, 0.5),
            a.clamp(min=b),
            a.relu(),
            a.amax(1),
            b.amin(0),
        )

    a, b = torch.randn(3, 37, device=device), torch.randn(3, 37, device=device)
    a[0, 2] = a[2, 36] = b[1, 5] = b[1, 35] = float("nan")
    return compile(fn)(a, b)


def softmax_of_huge_scaled_scores_is_finite(compile, device):
    """Softmax of very large scaled scores is a finite one-hot row."""
    f = compile(
        lambda scores, gain: ((scores * gain).softmax(-1), (scores * 3e13).log_softmax(-1).exp())
    )
    return f(torch.randn(6, 19, device=device), torch.tensor([-7e13], device=device))


def integer_division_rounds_as_eager_on_negatives(compile, device):
    """Floor and truncating division and both remainders keep their sign rules for data and for
    positions."""

    def fn(a, b):
        offset = torch.arange(a.numel(), device=a.device) - 17
        from_data = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
        return from_data, (offset // 4, offset % 5, offset % -3, offset // -6, a[offset % 7])

    a = torch.arange(-18, 18, device=device)
    return compile(fn)(a, torch.tensor([5, -5, 3, -2], device=device).repeat(9))


def float_floor_division_does_not_round_up(compile, device):
    """A float quotient just under a whole number floors to the number below."""
    values = torch.arange(1, 41, device=device).float()
    return compile(lambda v, width: v // width)(values, torch.full((40,), 0.2, device=device))


def integer_remainder_by_zero_does_not_kill_process(compile, device):
    """A zero integer divisor raises where eager raises and never ends the process."""
    f = compile(lambda a, b: a % b + 1)
    a = torch.arange(5, device=device)
    good = f(a, torch.full_like(a, 3))
    try:
        f(a, torch.zeros_like(a))
        raised = False
    except (RuntimeError, ZeroDivisionError):
        raised = True
    return good, raised


def cumsum_honours_dtype_and_leading_pad(compile, device):
    """Running sums return the requested dtype, and offsets padded in front start at zero."""

    def fn(valid):
        columns = torch.ones(2, 9, dtype=torch.bool, device=valid.device).cumsum(
            1, dtype=torch.float32
        )
        offsets = F.pad(valid.sum(1).cumsum(0), (1, 0))
        return columns, offsets, valid[:, :50].cumsum(1)

    return compile(fn)(torch.rand(1, 20000, device=device) < 0.8)


def variance_survives_large_mean(compile, device):
    """Variance of unit noise on a large offset is within one percent of the float64 answer."""
    f = compile(lambda short, long: (short.var(1), long.var(1), long.std(0)))
    short, long = (
        torch.randn(4, 24, device=device) + 5000,
        torch.randn(16, 6000, device=device) + 5000,
    )
    exact = short.double().var(1), long.double().var(1), long.double().std(0)
    return [
        bool(((got - want).abs() < 0.01 * want).all())
        for got, want in zip(f(short, long), exact, strict=True)
    ]


def scheduled_python_float_is_never_stale(compile, device):
    """A Python float that changes each call is current in clamp bounds and in their gradient."""
    f = compile(lambda x, bound: (x * bound).clamp(-bound, bound).square())
    results = []
    for bound in (2.0, 0.25, 0.75, 1.5):
        x = (torch.randn(30, device=device) * 2).requires_grad_()
        out = f(x, bound)
        out.sum().backward()
        results.append((out.detach(), x.grad))
    return results


def hand_written_attention_keeps_its_scale_and_axes(compile, device):
    """Attention-like code with an unusual scale or key permutation computes what was written."""

    def fn(q, k, v, bias):
        heads = [t.permute(0, 2, 1, 3) for t in (q, k, v)]
        scaled = ((heads[0] @ heads[1].transpose(-2, -1)).div(0.6) + bias).softmax(-1) @ heads[2]
        key_permuted = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).mul(0.4).softmax(
            -1
        ) @ v.transpose(1, 2)
        return {"scaled": scaled, "key_permuted": key_permuted}

    q, k, v = (torch.randn(2, 6, 6, 8, device=device) for _ in range(3))
    return compile(fn)(q, k, v, torch.randn(1, 1, 6, 6, device=device))


def overhanging_pool_window_gets_its_true_share(compile, device):
    """Average pooling with ceil_mode divides edge gradients by the clipped window size."""
    x = torch.randn(2, 3, 7, 10, device=device, requires_grad=True)
    out = compile(nn.AvgPool2d(4, 4, ceil_mode=True))(x)
    out.backward(torch.randn(out.shape, device=device))
    return out.detach(), x.grad


def bf16_gather_gradient_sums_duplicates(compile, device):
    """The backward of a bf16 gather adds the contributions of repeated indices."""
    table = torch.randn(3, 6, device=device).bfloat16().requires_grad_()
    picks = torch.randint(0, 6, (3, 40), device=device)
    out = compile(lambda t, i: t.gather(1, i) * 2)(table, picks)
    out.backward(torch.randint(-2, 3, (3, 40), device=device).bfloat16())
    return out.detach(), table.grad


def remainder_rounds_its_python_divisor(compile, device):
    """In 16 bits, 0.3 is another number, and the remainder shows each multiple of the gap."""
    x = torch.tensor([0.3, 5.0, -7.7, 90.0], device=device).bfloat16()
    return compile(lambda x: (x % 0.3, x.fmod(0.3)))(x)


def changing_numbers_go_through_any_arithmetic(compile, device):
    """A cyclic schedule, and a changing float beside `alpha`."""

    def fn(x, rate, step):
        return torch.add(x * 0.9 ** (step % 3), rate % 0.3, alpha=2).clamp(max=rate).sin()

    f, x = compile(fn), torch.randn(7, device=device, requires_grad=True)
    outputs = [f(x, 0.1 + step / 7, step) for step in range(2, 7)]
    return outputs, [torch.autograd.grad(y.sum(), x) for y in outputs]


def angle_of_negative_zero_follows_this_torch(compile, device):
    """It is 0 in torch 2.11 and pi in 2.16, so `angle` has no rule."""
    x = torch.tensor([-0.0, 0.0, -2.0, float("nan")], device=device)
    return compile(lambda x: x.angle() + 1)(x)
