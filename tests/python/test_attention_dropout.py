"""Dropout runs inside attention's kernels, with one mask for forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from emulation import Emulator
from programs import Maker

import hotpass
from hotpass._runtime import kernels


@pytest.mark.parametrize(
    ("capability", "width"), [(86, 64), (90, 64), (86, 256), (90, 256), (80, 320)]
)
def test_every_pass_drops_the_same_weights(capability, width, monkeypatch):
    emulator = Emulator(capability)
    monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    attend = hotpass.compile(lambda *x: F.scaled_dot_product_attention(*x, None, 0.25, scale=0.1))
    q, k = (Maker("cpu")(1, 1, length, width, dtype=torch.float16) for length in (140, width))
    v = torch.eye(width).to(q)[None, None].requires_grad_()
    out = attend(q, k, v)  # with the identity for values, the dropped weights themselves
    assert abs((out == 0).float().mean() - 0.25) < 0.02
    want = ((q.double() @ k.double().mT * 0.1).softmax(-1) * (out != 0) / 0.75) @ v.double()
    tangent = torch.randn_like(out)
    ours = [out, *torch.autograd.grad(out, (q, k, v), tangent)]
    exact = [want, *torch.autograd.grad(want, (q, k, v), tangent.double())]
    assert all((a - b).norm() < 2e-3 * b.norm() for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("width", [32, 64])
def test_dropout_uses_one_mask_in_both_directions(width, device):
    compiled = hotpass.compile(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))
    q = torch.zeros(2, 2, width, width, device=device, dtype=torch.bfloat16)
    # With equal scores and the identity for values, the result is the dropped weights themselves.
    v = torch.eye(width).to(q).repeat(2, 2, 1, 1).requires_grad_()
    weights = compiled(q, v)
    assert abs((weights != 0).float().mean() - 0.5) < 0.04
    (gradient,) = torch.autograd.grad(weights, v, v.detach())
    assert torch.equal(gradient.mT, weights)


def causal_and_grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, None, 0.3, is_causal=True, enable_gqa=True)


def with_a_learned_bias(q, k, v):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], k[:, :1, :, :1].mT, 0.3)


def written_out(q, k, v):
    return F.dropout((2 * (q[:, :2] @ k.mT / 8).tanh()).softmax(-1), 0.3) @ v


each_spelling = pytest.mark.parametrize(
    "attend", [causal_and_grouped, with_a_learned_bias, written_out]
)


def heads(queries, keys):
    return [Maker("cpu")(2, *sizes, 16) for sizes in ((4, queries), (2, keys), (2, keys))]


@each_spelling
def test_rerun_in_eager_repeats_the_mask_of_the_cpu(attend, dumped):
    """With `create_graph`, the gradients are eager's, from all the weights in memory."""
    compiled = hotpass.compile(lambda *x: F.dropout(attend(*(F.dropout(t, 0.1) for t in x)), 0.1))
    for lengths in [(75, 77), (40, 531)]:
        inputs = heads(*lengths)
        loss = compiled(*inputs).square().sum()
        ours = torch.autograd.grad(loss, inputs, retain_graph=True)
        eager = torch.autograd.grad(loss, inputs, create_graph=True)
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
        sum(gradient.square().sum() for gradient in eager).backward()
        assert all(x.grad.isfinite().all() and x.grad.any() for x in inputs)
    assert "= attention(" in dumped("forward")
    assert "matmul(" not in dumped("forward") + dumped("backward")


@each_spelling
def test_rerun_is_refused_after_the_mask_of_a_gpu(attend, emulated_cuda):
    inputs = [x.detach().bfloat16().requires_grad_() for x in heads(40, 40)]
    slopes = torch.autograd.grad(hotpass.compile(attend)(*inputs).sum(), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="force_eager"):
        slopes[0].sum().backward()
