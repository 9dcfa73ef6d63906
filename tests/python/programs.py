"""Small training programs that between them reach every shape of generated kernel.

Each is a function of a maker of random tensors. It gives the function to compile and its inputs.
"""

import torch
import torch.nn.functional as F

import hotpass

BF16 = torch.bfloat16


def ragged_pointwise(new):
    return lambda x, y: F.gelu(x * y) + x.tanh(), [
        new(3, 1031, dtype=BF16),
        new(3, 1031, dtype=BF16),
    ]


def broadcast_and_transpose(new):
    return lambda x, y, b: (x + y.t()).sigmoid() * b, [new(37, 24), new(24, 37), new(24)]


def transposes_through_shared_memory(new):
    """Ragged tiles both ways, nine taps to a row, and a padded piece."""

    def f(image, filters, matrix):
        last = torch.channels_last
        return (
            image.contiguous(memory_format=last),
            filters.to(BF16, memory_format=last),
            F.pad(matrix.t(), (0, 3)).exp().contiguous(),
        )

    return f, [new(3, 72, 8, 11, dtype=BF16), new(30, 72, 3, 3), new(131, 133)]


def batch_norm_down_ragged_columns(new):
    """Each thread loads several rows at once, and the last ones are past the end."""

    def f(x, narrow, weight, bias):
        y = F.batch_norm(x.permute(0, 3, 1, 2), None, None, weight, bias, True).relu()
        return y, F.batch_norm(narrow, None, None, training=True)

    return f, [new(3, 13, 17, 64, dtype=BF16), new(1101, 11), new(64), new(64)]


def residual_layer_norm(new):
    def f(x, residual, weight, bias):
        h = x + residual
        return F.layer_norm(h, (768,), weight, bias).to(BF16), h

    return f, [new(3, 11, 768, dtype=BF16), new(3, 11, 768), new(768), new(768)]


def wide_rms_norm(new):
    def f(x, weight):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return f, [new(9, 5120, dtype=BF16), new(5120, dtype=BF16)]


def narrow_norm_with_a_tail(new):
    inputs = [new(300, 20, dtype=torch.float16), new(20, dtype=torch.float16)]
    return lambda x, weight: F.layer_norm(x, (20,), weight), inputs


def softmax_down_columns(new):
    return lambda x: x.softmax(1), [new(3, 45, 16, dtype=torch.float64)]


def cross_entropy_over_many_classes(new):
    labels = new.integers(16391, 17)
    labels[::3] = -100
    return lambda x, y: F.cross_entropy(x.float(), y), [new(17, 16391, dtype=BF16), labels]


def cross_entropy_as_autocast_runs_it(new):
    def f(x, bias, y):
        return F.nll_loss((x + bias).log_softmax(1).float(), y, reduction="none")

    return f, [new(40, 8200, dtype=BF16), new(8200, dtype=BF16), new.integers(8200, 40)]


def split_sums(new):
    return lambda x: (x.square().sum(), x.amax(0), x.argmin()), [new(700, 96)]


def rotary_embedding(new):
    def f(x, angles):
        x = x.transpose(1, 2)
        turned = torch.cat((-x[..., 32:], x[..., :32]), -1)
        return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)

    return f, [new(2, 7, 3, 64, dtype=BF16), new(7, 64).detach()]


def normalized_queries_and_keys(new):
    def f(x, weight):
        q, k, v = x.unflatten(1, (-1, 32)).split([3, 1, 1], 1)
        q, k = (F.rms_norm(each, (32,), weight) for each in (q, k))
        return q * k + v

    return f, [new(37, 160, dtype=BF16), new(32, dtype=BF16)]


def gated_unit_with_bias(new):
    def f(x, bias):
        gate, up = (x + bias).chunk(2, -1)
        return F.silu(gate) * up

    return f, [new(70, 96, dtype=BF16), new(96, dtype=BF16)]


def embedding_with_repeats(new):
    inputs = [new(11, 40, dtype=BF16), new.integers(11, 4, 9)]
    return lambda table, ids: F.embedding(ids, table, padding_idx=2) * 2, inputs


def gather_and_scatter(new):
    def f(x, where):
        picked = x.gather(1, where)
        counts = torch.zeros_like(where).scatter_add(1, where % 5, where)
        return picked, counts, x.detach().scatter_reduce(1, where, picked.detach() + 1, "amax")

    return f, [new(6, 33), new.integers(33, 6, 50)]


def indices_from_a_scan_and_a_reduction(new):
    """Threads past the last row take part in both, and so come by indices that no row has."""

    def f(x, keep):
        return x.masked_scatter(keep, x), x.gather(1, x.argmax(1, keepdim=True)) - x

    return f, [new(5, 23), new.integers(1, 5, 23) == 0]


def running_sums(new):
    return lambda x, n: (x.cumsum(1), (n > 3).cumsum(0)), [new(3, 2100), new.integers(9, 77, 2)]


def pad_and_slice(new):
    return lambda x: F.pad(x[:, 3:-2:2], (2, 5, 1, 0), value=1.5).exp(), [new(5, 41)]


def padding_within_a_vector(new):
    def f(x, scale):
        return F.pad(x[:, :61] * scale, (0, 11)).exp()

    return f, [new(7, 64, dtype=torch.bfloat16), new(7, 1, dtype=torch.bfloat16)]


def odd_rows_without_their_padding(new):
    """Each row is stored from another offset within a cache line."""

    def f(padded):
        logits = padded[:, :20011].contiguous()
        return logits, logits.float().logsumexp(1)

    return f, [new(5, 20032, dtype=BF16)]


def input_at_an_odd_address(new):
    return lambda x: (x * 2).sum(1), [new(1 + 6 * 64).detach()[1:].view(6, 64).requires_grad_()]


def small_integers_and_bools(new):
    def f(n):
        small = n.to(torch.int8)
        return small * small, (n - 128) // 7, (n > 9) & (small < 0), n.to(torch.uint8) >> 2

    return f, [new.integers(256, 5, 64)]


PROGRAMS = [
    ragged_pointwise,
    broadcast_and_transpose,
    transposes_through_shared_memory,
    batch_norm_down_ragged_columns,
    residual_layer_norm,
    wide_rms_norm,
    narrow_norm_with_a_tail,
    softmax_down_columns,
    cross_entropy_over_many_classes,
    cross_entropy_as_autocast_runs_it,
    split_sums,
    rotary_embedding,
    normalized_queries_and_keys,
    gated_unit_with_bias,
    embedding_with_repeats,
    gather_and_scatter,
    indices_from_a_scan_and_a_reduction,
    running_sums,
    pad_and_slice,
    padding_within_a_vector,
    odd_rows_without_their_padding,
    input_at_an_odd_address,
    small_integers_and_bools,
]


class Maker:
    def __init__(self, device):
        self.device = device

    def __call__(self, *sizes, dtype=torch.float32):
        return torch.randn(sizes, device=self.device).to(dtype).requires_grad_()

    def integers(self, limit, *sizes):
        return torch.randint(limit, sizes, device=self.device)


def results_and_gradients(function, inputs):
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    differentiable = [output for output in outputs if output.requires_grad]
    if not differentiable:
        return outputs
    # Exact in every dtype, so that all runs get the same.
    generator = torch.Generator().manual_seed(1)
    tangents = [
        (torch.randint(1, 17, y.shape, generator=generator) / 8 - 1.0625).to(y)
        for y in differentiable
    ]
    return [
        *outputs,
        *torch.autograd.grad(differentiable, [x for x in inputs if x.requires_grad], tangents),
    ]


def assert_as_accurate_as_eager(function, inputs, compiled=None):
    """Against a float64 run, each error is at most twice eager's, plus a few roundings."""
    exact_inputs = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    exact = results_and_gradients(function, exact_inputs)
    eager = results_and_gradients(function, inputs)
    got = results_and_gradients(compiled or hotpass.compile(function), inputs)
    for k, (ours, theirs, truth) in enumerate(zip(got, eager, exact, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {k}"
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), f"result {k}"
            continue
        roundings = torch.finfo(ours.dtype).eps * (0.5 if ours.element_size() == 2 else 8)
        allowed = 2 * (theirs - truth).double().norm() + roundings * truth.double().norm()
        assert (ours - truth).double().norm() <= allowed, f"result {k}"
