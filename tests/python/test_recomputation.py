"""A forward that the user's own code runs again in backward draws the same numbers both times."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from frontend import graphs, through_backend
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import hotpass

both_entry_points = pytest.mark.parametrize("compile", [hotpass.compile, through_backend])


def generator_of(x):
    return torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator


class Checkpoint(torch.autograd.Function):
    """As training libraries write theirs. Its backward runs the layer outside compiled code."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.state = layer, generator_of(x).get_state()
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        present = generator_of(x).get_state()
        generator_of(x).set_state(ctx.state)
        with torch.enable_grad():
            y = ctx.layer(x)
        generator_of(x).set_state(present)
        y.backward(gradient)
        return None, x.grad


def plain(x):
    return F.dropout(x.sin(), 0.5)


def transposed_after_an_unused_mask(x):
    F.dropout(x, 0.1)
    y = F.dropout(x.transpose(1, 2).sin(), 0.3) + torch.rand_like(x).transpose(1, 2)
    return F.dropout(y, 0.2, inplace=True)


def attention(x):
    return F.dropout(F.scaled_dot_product_attention(x, x.sin(), x.cos(), dropout_p=0.4), 0.2)


def written_attention(x):
    return F.dropout((x @ x.mT / 8).softmax(-1), 0.4) @ x.sin()


def seeded_step(function, x):
    torch.manual_seed(1)
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x)


@both_entry_points
@pytest.mark.parametrize(
    "layer", [plain, transposed_after_an_unused_mask, attention, written_attention]
)
def test_compiled_forward_with_an_eager_recomputation(layer, compile, device):
    def function(x):
        return Checkpoint.apply(layer, x * 2) + 1

    x = torch.randn(2, 3, 16, 8, device=device, requires_grad=True)
    got, want = seeded_step(compile(function), x), seeded_step(function, x)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def checkpoint_by_hooks(layer, x):
    """A library's own non-reentrant checkpoint: it finds each saved tensor by its number."""
    state, numbers, recomputed = generator_of(x).get_state(), itertools.count(), []

    def unpack(number):
        if not recomputed:
            generator_of(x).set_state(state)
            with torch.enable_grad(), saved_tensors_hooks(recomputed.append, lambda _: None):
                layer(x)
        return recomputed[number].detach()

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        return layer(x)


@both_entry_points
def test_own_non_reentrant_checkpoint_inside_the_compiled_function(compile):
    def function(x):
        return checkpoint_by_hooks(lambda x: plain(x.exp().cos()) * x, x * 2) + 1

    x = torch.randn(8, 16, requires_grad=True)
    torch.testing.assert_close(seeded_step(compile(function), x), seeded_step(function, x))


def test_eager_forward_with_a_compiled_recomputation(device):
    compiled, x = hotpass.compile(plain), torch.randn(8, 16, device=device, requires_grad=True)
    compiled(x)  # the variant with fused dropout must not serve

    def layer(x):
        return compiled(x) if torch.is_grad_enabled() else plain(x)

    torch.testing.assert_close(
        seeded_step(lambda x: Checkpoint.apply(layer, x), x), seeded_step(plain, x)
    )


@pytest.mark.parametrize("first", [torch.no_grad, torch.enable_grad])
def test_second_pass_from_the_same_state_in_the_other_mode(first, device):
    compiled, x = hotpass.compile(plain), torch.randn(8, 16, device=device, requires_grad=True)
    for _ in range(2):
        state = generator_of(x).get_state()
        with first():
            before = compiled(x)
        generator_of(x).set_state(state)
        with torch.set_grad_enabled(first is torch.no_grad):
            assert torch.equal(compiled(x), before)


def test_ordinary_training_keeps_fused_dropout(dumped):
    compiled = hotpass.compile(plain)
    for _ in range(3):
        compiled(torch.randn(8, 16, requires_grad=True)).sum().backward()
    assert graphs() == 1
    assert "eager_dropout" not in dumped("input")


def test_non_reentrant_checkpoint_inside_a_reentrant_one(device):
    compiled, x = hotpass.compile(plain), torch.randn(8, 16, device=device, requires_grad=True)

    def nested(x):
        return Checkpoint.apply(lambda x: checkpoint(compiled, x, use_reentrant=False), x)

    torch.testing.assert_close(seeded_step(nested, x), seeded_step(plain, x))


def test_second_derivative_of_the_variant_with_eager_numbers():
    compiled, x = hotpass.compile(plain), torch.randn(8, 16, requires_grad=True)
    with torch.no_grad():
        torch.manual_seed(1)
        compiled(x)

    def curvature(function):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(curvature(compiled), curvature(plain))


@both_entry_points
def test_non_reentrant_checkpoint_after_a_later_call_has_recompiled(compile):
    class Layer(nn.Linear):
        def forward(self, x):
            return x + super().forward(x).tanh() * self.scale

    layers = [Layer(8, 8) for _ in range(3)]
    for number, layer in enumerate(layers):
        layer.scale = 0.5**number

    def gradients(layers, x):
        y = x
        for layer in layers:
            y = checkpoint(layer, y, use_reentrant=False)
        return torch.autograd.grad(y.square().sum(), x)

    x = torch.randn(3, 8, requires_grad=True)
    want = gradients(layers, x)
    layers = list(map(compile, layers))
    for _ in range(2):
        torch.testing.assert_close(gradients(layers, x), want)
