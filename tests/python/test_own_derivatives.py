"""Custom backwards that ignore their gradient, behind an output that the loss may leave out."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import hotpass


def function_with(derivative):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return derivative(gradient, *ctx.saved_tensors)

    return Function


DERIVATIVES = {
    "ones": lambda g, x: torch.ones_like(g),
    "saved": lambda g, x: x.cos(),
    "affine": lambda g, x: 3 * (g + x),
    "shifted": lambda g, x: g - 1,
    "sized": lambda g, x: x * g.size(0),
    "fused sum": lambda g, x: torch.addcmul(x, g, x),
    "into a buffer": lambda g, x: torch.empty_like(x).copy_(g).add_(x),
}


def gradients(run, leaves, used):
    outputs = run()
    return torch.autograd.grad(sum(outputs[k].sum() for k in used), leaves, allow_unused=True)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_backward_of_an_unused_output_adds_nothing(name):
    function = function_with(DERIVATIVES[name])

    def f(x, y):
        return x.sin(), function.apply(x * y)

    leaves = [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    compiled = hotpass.compile(f, fullgraph=True)
    for used in ([0], [1], [0, 1]):
        torch.testing.assert_close(
            gradients(lambda: compiled(*leaves), leaves, used),
            gradients(lambda: f(*leaves), leaves, used),
        )


def test_auxiliary_loss_of_unused_layers_is_not_injected():
    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, loss):
            ctx.save_for_backward(loss)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, torch.ones_like(ctx.saved_tensors[0])

    class Layer(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return Inject.apply(y, y.square().mean())

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Layer(4, 4) for _ in range(5))

        def forward(self, x):
            states = []
            for layer in self.layers:
                states.append((x := layer(x)).sin())
            return states

    net, x = Net(), torch.randn(3, 4)
    compiled, leaves = hotpass.compile(net, fullgraph=True), list(net.parameters())
    for used in ([1], [4]):
        torch.testing.assert_close(
            gradients(lambda: compiled(x), leaves, used), gradients(lambda: net(x), leaves, used)
        )


def assert_same_gradients(f, leaves, uses, inputs=None):
    compiled, inputs = hotpass.compile(f, fullgraph=True, dynamic=False), inputs or leaves
    for used in uses:
        actual, expected = (gradients(lambda g=g: g(*inputs), leaves, used) for g in (compiled, f))
        assert [x is None for x in actual] == [x is None for x in expected]
        torch.testing.assert_close(actual, expected)


def test_backward_on_subclasses_adds_nothing():
    function = function_with(DERIVATIVES["affine"])
    leaves = [TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_() for _ in range(3)]
    assert_same_gradients(
        lambda x, y, z: (x.sin(), function.apply(x * y), z.floor()), leaves, ([0], [1, 2])
    )


def test_backward_of_an_unused_operator_adds_nothing():
    @torch.library.custom_op("own_derivatives::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda ctx, gradient: gradient + 1)
    leaves = [torch.randn(3, requires_grad=True) for _ in range(2)]
    assert_same_gradients(lambda x, y: (x.sin(), double(x * y)), leaves, ([0], [1]))


def test_function_gets_zeros_for_its_unused_output():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x * 2, y * 2

        @staticmethod
        def backward(ctx, first, second):
            return first * second.exp(), second

    leaves = [torch.randn(3, requires_grad=True) for _ in range(3)]
    assert_same_gradients(lambda x, y, z: (*Pair.apply(x, y), z.sin()), leaves, ([0], [1], [2]))


def test_zeros_and_none_in_reused_layers():
    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.rounded, self.constant = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return super().forward(x) + self.rounded(x).floor() + self.constant(x) ** 0

    layers = nn.ModuleList(Layer() for _ in range(4))

    def states(x):
        return [(x := layer(x)).sin() for layer in layers]

    assert_same_gradients(states, list(layers.parameters()), ([1], [3]), [torch.randn(3, 4)])
