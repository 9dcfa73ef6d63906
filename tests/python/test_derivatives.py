"""Code that takes derivatives itself is compiled, and trains as in eager."""

import pytest
import torch
import torch.nn.functional as F
from frontend import graphs, through_backend
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import hotpass
from hotpass._lowering import corrections


def assert_trains_alike(loss, model, batches, compile=hotpass.compile, **settings):
    def train(function):
        model.zero_grad()
        losses = [function(*batch) for batch in batches]
        sum(losses).backward()
        return losses, [p.grad for p in model.parameters()]

    torch.testing.assert_close(train(compile(loss, **settings)), train(loss))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return x + F.silu(self.linear(self.norm(x)))


def stack(device="cpu"):
    return nn.Sequential(*(Block() for _ in range(3))).to(device, torch.float64)


def randn(*sizes, device="cpu"):
    return torch.randn(sizes, device=device, dtype=torch.float64)


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_forces_are_one_graph_for_any_number_of_atoms(compile, device):
    net = nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 1)).to(device, torch.float64)

    def loss(positions, pairs):
        positions = positions.detach().requires_grad_()
        energy = net((positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1, keepdim=True)).sum()
        (forces,) = torch.autograd.grad(-energy, positions, create_graph=True)
        return energy + forces.square().sum()

    batches = [
        (randn(n, 3, device=device), torch.triu_indices(n, n, 1, device=device)) for n in (4, 6)
    ]
    assert_trains_alike(loss, net, batches, compile, fullgraph=True)
    assert graphs() == 1


def test_gradient_penalty_through_repeated_layers(device):
    critic = stack(device)

    def loss(real, fake):
        mixed = (real * 0.3 + fake * 0.7).requires_grad_(True)
        scores = critic(mixed)
        (slope,) = torch.autograd.grad(scores, [mixed], torch.ones_like(scores), True, True)
        return critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()

    assert_trains_alike(loss, critic, [randn(2, 5, 4, device=device)], fullgraph=True)


def test_gradient_penalty_through_a_convolution_and_a_group_norm(device):
    critic = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.AvgPool2d(2))

    def loss(images):
        images = images.detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(images).sum(), images, create_graph=True)
        return slope.square().sum()

    batches = [[randn(3, 2, 6, 6, device=device)]]
    assert_trains_alike(loss, critic.to(device, torch.float64), batches, fullgraph=True)


def test_second_derivative_by_an_input_through_attention():
    net = nn.MultiheadAttention(4, 2, batch_first=True).double()

    def loss(x):
        with sdpa_kernel(SDPBackend.MATH):
            u = net(x, x, x, need_weights=False)[0].tanh().sum()
        (slope,) = torch.autograd.grad(u, x, create_graph=True)
        return torch.autograd.grad(slope[..., 0].sum(), x, create_graph=True)[0].square().sum()

    assert_trains_alike(loss, net, [[randn(2, 3, 4).requires_grad_()]], dynamic=False)
    assert graphs() == 1


def test_gradient_that_is_a_constant_target():
    net = stack()

    def loss(x):
        x = x.clone().requires_grad_()
        out = net(x)
        (slope,) = torch.autograd.grad(out.square().sum(), x, retain_graph=True)
        return (out + net(x + slope.sign())).sum()

    assert_trains_alike(loss, net, [[randn(5, 4)]], fullgraph=True)


def test_input_that_comes_to_depend_on_another():
    def slope(x, y):
        return torch.autograd.grad((x * y).sum(), x)[0]

    compiled, x = hotpass.compile(slope), randn(3).requires_grad_()
    for make in (lambda: randn(3).requires_grad_() * 0 + 1, x.exp):
        compiled(x, randn(3).requires_grad_())
        torch.testing.assert_close(compiled(x, make()), slope(x, make()))


@pytest.mark.parametrize("returns_leaf", [True, False])
def test_new_leaf_that_code_outside_can_see(returns_leaf):
    def function(x):
        leaf = x.sin().requires_grad_()
        return leaf * 2, leaf if returns_leaf else None

    doubled, leaf = hotpass.compile(function)(randn(3))
    doubled.sum().backward()
    assert leaf is None or leaf.grad.tolist() == [2] * 3


def test_jvp_through_norms_is_one_graph(device):
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), nn.BatchNorm1d(4).eval()
    net = nn.Sequential(stack(), *norms).to(device, torch.float64)
    for weight in net.parameters():
        nn.init.normal_(weight)

    def loss(z, velocity):
        u, change = torch.func.jvp(net, (z,), (velocity,))
        return (u - (velocity - change).detach()).square().mean() + u.mean()

    batches = [tuple(map(torch.clone, randn(2, 6, 4, 4, device=device))) for _ in range(2)]
    assert_trains_alike(loss, net, batches, fullgraph=True)
    assert graphs() == 1


def test_forward_mode_through_attention():
    def tangent(x, bias):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(F.scaled_dot_product_attention(dual, x, x, bias)).tangent

    inputs = torch.randn(2, 2, 40, 16), torch.randn(40, 40, requires_grad=True)
    torch.testing.assert_close(
        hotpass.compile(tangent)(*inputs).detach(), tangent(*inputs).detach()
    )


def test_graph_that_fails_to_compile_in_forward_mode_runs_eagerly(monkeypatch):
    monkeypatch.delenv("HOTPASS_STRICT")
    monkeypatch.setattr(corrections, "has_tangents", lambda graph: False)
    with pytest.warns(UserWarning, match="could not compile"):
        test_forward_mode_through_attention()


def test_asking_whether_a_tensor_is_transformed_breaks_no_graph():
    def scale(x):
        return x * (2 if torch._C._functorch.is_functorch_wrapped_tensor(x) else 3)

    def both(x):
        return scale(x), torch.vmap(scale)(x)

    x = torch.randn(3, 4)
    torch.testing.assert_close(hotpass.compile(both, fullgraph=True)(x), (3 * x, 2 * x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("function", [Cube, Exp])
def test_second_derivative_through_a_custom_function(function):
    net = nn.Linear(4, 4).double()

    def loss(x):
        x = x.detach().requires_grad_()
        energy = (function.apply(net(x)).sin() + x.square()).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].square().sum()

    assert_trains_alike(loss, net, [[randn(3, 4)]])


def jagged(offsets, device):
    values = torch.randn(offsets[-1], 8, device=device)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets, device=device))


@pytest.mark.parametrize("pools", [False, True])
def test_jagged_batches(pools, device):
    net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()).to(device)

    def forward(x):
        y = x + net(x)
        return y.to_padded_tensor(0.0, (x.size(0), 6, 8)).sum(1) if pools else y

    def compile(loss):
        compiled = hotpass.compile(forward, fullgraph=True)
        return lambda x: loss(x, compiled)

    def loss(x, forward=forward):
        return (forward(x) if pools else forward(x).values()).square().mean()

    batches = [[jagged(o, device)] for o in ([0, 3, 8], [0, 4, 6, 11], [0, 2, 3, 7, 9])]
    assert_trains_alike(loss, net, batches, compile)
    assert graphs() <= 2


@pytest.mark.parametrize("used", range(2))
def test_gradient_of_a_jagged_input_from_one_of_two_outputs(used):
    def gradient(function):
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
        function(x)[used].values().sum().backward()
        return x.grad.values()

    def function(x):
        return x.sin(), x.cos()

    rows = [torch.randn(3, 8), torch.randn(5, 8)]
    torch.testing.assert_close(gradient(hotpass.compile(function)), gradient(function))


def test_jagged_tensor_that_is_made_in_the_graph():
    net = nn.Linear(8, 8)

    def loss(values, offsets):
        batch = torch.nested.nested_tensor_from_jagged(values.sin(), offsets)
        return net(batch).softmax(-1).values().square().sum()

    batches = [(torch.randn(o[-1], 8), torch.tensor(o)) for o in ([0, 3, 8], [0, 4, 6, 11])]
    assert_trains_alike(loss, net, batches, fullgraph=True)
