"""Repeated layers are traced once, and layers that only look alike stay right."""

import functools
import types

import pytest
import torch
from frontend import assert_same_step, graphs, through_backend, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotpass

WIDTH = 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.shift = 1

    def forward(self, x):
        return x + self.linear(x).roll(self.shift, -1).tanh()


def stack(kind=Layer, depth=5):
    return nn.Sequential(*(kind() for _ in range(depth)))


def batch(rows=3):
    return torch.randn(rows, WIDTH, requires_grad=True)


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_depth_adds_no_tracing(compile, traced, texts):
    eager, net = twins(stack(depth=12), compile)
    for rows in (3, 8):
        assert_same_step(net, eager, batch(rows))
    (text,) = texts
    assert traced == ["0", "1"]
    assert (text.count("aten.tanh.default"), text.count("call_forward")) == (1, 12)
    with torch.no_grad():
        torch.testing.assert_close(net(torch.ones(3, WIDTH)), eager(torch.ones(3, WIDTH)))


def other_shift(layer):
    layer.shift = 2


def frozen(layer):
    layer.linear.weight.requires_grad_(False)


def hooked(layer):
    layer.linear.register_forward_hook(lambda module, args, output: output * 3)


def no_bias(layer):
    layer.linear.bias = None


def other_class(layer):
    layer.linear = nn.Identity()


def patched_forward(layer):
    layer.linear.forward = torch.cos


CHANGES = [other_shift, frozen, hooked, no_bias, other_class, patched_forward]


@pytest.mark.parametrize("change", CHANGES)
def test_layer_that_comes_to_differ(change, traced):
    eager, net = twins(stack())
    for _ in range(3):  # Dynamo's guards take short cuts once they have passed
        assert_same_step(net, eager, batch())
    traced.clear()
    change(net[3])
    change(eager[3])
    assert_same_step(net, eager, batch())
    assert traced == ["0", "1", "3"]


def closure(scale):
    return lambda x: x * scale


# For each kind of attribute: how to make one from a number, and how a layer uses it.
ATTRIBUTES = {
    "closure": (closure, lambda f, x: f(x)),
    "default": (lambda n: lambda x, scale=n: x * scale, lambda f, x: f(x)),
    "partial": (lambda n: functools.partial(torch.mul, other=n), lambda f, x: f(x)),
    "function": (lambda n: torch.sin if n == 2 else torch.cos, lambda f, x: f(x)),
    "length": (lambda n: [1] * n, lambda items, x: x * len(items)),
    "tuple": (lambda n: (1, n), lambda items, x: x * sum(items)),
    "dict": (lambda n: {"scale": n}, lambda items, x: x * items.get("scale", 7)),
    "keys": (lambda n: {str(n): 1}, lambda items, x: x * (3 if "2" in items else 5)),
    "set": (lambda n: {n}, lambda items, x: x * (3 if 2 in items else 5)),
    "string": (lambda n: "a" * n, lambda text, x: x * len(text)),
    "object": (lambda n: types.SimpleNamespace(scale=n), lambda o, x: x * o.scale),
    "tensor": (lambda n: torch.full((1,), n), lambda tensor, x: x * tensor),
    "shape": (torch.ones, lambda tensor, x: x * len(tensor)),
    "type": (lambda n: n if n == 2 else str(n), lambda v, x: x * (3 if isinstance(v, int) else 5)),
}


@pytest.mark.parametrize(
    ("kind", "compile"),
    [*((kind, hotpass.compile) for kind in ATTRIBUTES), ("default", through_backend)],
)
def test_any_kind_of_attribute_tells_layers_apart(kind, compile):
    make, use = ATTRIBUTES[kind]

    class Configured(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Tanh())
            self.attribute = make(2)

        def forward(self, x):
            return use(self.attribute, self[0](x))

    net, x = stack(Configured), torch.randn(3)
    net[3].attribute = make(3)
    compiled = compile(lambda x: net(x))
    for _ in range(3):
        torch.testing.assert_close(compiled(x), net(x))
    net[4].attribute = make(3)
    torch.testing.assert_close(compiled(x), net(x))


def test_alternating_kinds_are_each_traced_once(traced):
    net = stack(depth=8)
    for layer in net[::2]:
        other_shift(layer)
    eager, net = twins(net)
    assert_same_step(net, eager, batch())
    assert traced == ["0", "1", "2", "3"]


def test_weight_tied_in_some_layers_only():
    class Twice(Layer):
        def __init__(self):
            super().__init__()
            self.second = nn.Linear(WIDTH, WIDTH)
            self.second.weight = self.linear.weight

        def forward(self, x):
            return self.second(super().forward(x))

    net = stack(Twice)
    net[3].second = nn.Linear(WIDTH, WIDTH)
    net[4].linear = net[0].linear
    eager, net = twins(net)
    assert_same_step(net, eager, batch())


class Loop(nn.Module):
    """Layers of one kind, called by `body(model, index, layer, x)`."""

    def __init__(self, kind, body):
        super().__init__()
        self.layers = nn.ModuleList(kind() for _ in range(5))
        self.body = body

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = self.body(self, index, layer, x)
        return x


def test_argument_that_differs():
    class Scaled(Layer):
        def forward(self, x, scale):
            return super().forward(x) * scale

    eager, net = twins(Loop(Scaled, lambda model, i, layer, x: layer(x, 0.5 if i < 3 else 1)))
    assert_same_step(net, eager, batch())


def test_attribute_that_the_loop_sets():
    def body(model, index, layer, x):
        layer.shift = 1 if index < 3 else 2
        return layer(x)

    eager, net = twins(Loop(Layer, body))
    assert_same_step(net, eager, batch())


def test_outside_state_that_the_loop_changes():
    state = {"scale": 1}

    class Scaled(Layer):
        def forward(self, x):
            return super().forward(x) * state["scale"]

    def body(model, index, layer, x):
        if index in (0, 3):
            state["scale"] = 1 + index
        return layer(x)

    eager, net = twins(Loop(Scaled, body))
    assert_same_step(net, eager, batch())


@pytest.mark.parametrize("keeps", [None, 3])
def test_outside_state_that_each_layer_puts_back(keeps, traced):
    state = Options(1)

    class Scoped(Layer):
        def forward(self, x):
            previous, state.scale = state.scale, state.scale + 1
            y = super().forward(x) * state.scale
            state.scale = previous + self.left
            return y

    net, x = stack(Scoped), batch()
    for index, layer in enumerate(net):
        layer.left = int(index == keeps)
    expected, state.scale = (net(x), state.scale), 1
    torch.testing.assert_close((hotpass.compile(net)(x), state.scale), expected)
    assert traced == (["0", "1", "3", "4"] if keeps else ["0", "1"])


def test_layer_that_reads_one_particular_sibling():
    class Reaching(Layer):
        def forward(self, x):
            return super().forward(x) + net[0].linear.bias

    net = stack(Reaching)
    x = batch()
    expected = net(x)
    torch.testing.assert_close(hotpass.compile(net)(x), expected)


class Options:
    def __init__(self, scale):
        self.scale = scale


DEFAULT = Options(2)


def test_layer_without_the_global_that_the_others_share():
    class Configured(Layer):
        def __init__(self):
            super().__init__()
            self.options = DEFAULT

        def forward(self, x):
            return super().forward(x) * self.options.scale

    net = Loop(Configured, lambda model, index, layer, x: layer(x / DEFAULT.scale))
    net.layers[3].options = Options(5)
    x = batch()
    expected = net(x)
    torch.testing.assert_close(hotpass.compile(net)(x), expected)


def test_layers_with_side_effects_keep_them():
    class Recording(Layer):
        def forward(self, x, losses):
            losses.append(x.mean())
            return super().forward(x)

    class Model(Loop):
        def forward(self, x):
            losses = []
            for layer in self.layers:
                x = layer(x, losses)
            return x * len(losses) + sum(losses)

    eager, net = twins(Model(Recording, None))
    assert_same_step(net, eager, batch())


def test_layers_update_their_own_buffers():
    eager, net = twins(stack(lambda: nn.Sequential(Layer(), nn.BatchNorm1d(WIDTH))).double())
    assert_same_step(net, eager, batch(6).double())
    torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))


def test_unused_output_of_a_layer_leaves_its_weights_without_gradients(traced):
    class Forked(Layer):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(WIDTH, 2)

        def forward(self, x):
            return super().forward(x), None, self.head(x)

    eager, net = twins(Loop(Forked, lambda model, index, layer, x: layer(x)[0]))
    assert_same_step(net, eager, batch())
    assert net.layers[3].head.weight.grad is None
    assert traced == ["0", "1"]


def triple_gradient(x):
    x.register_hook(lambda gradient: gradient * 3)


def test_hook_on_an_output_that_its_layer_uses_too():
    class Revealing(Layer):
        def forward(self, x):
            hidden = self.linear(x)
            return hidden.tanh(), hidden

    def body(model, index, layer, x):
        y, hidden = layer(x)
        if index == 3:
            triple_gradient(hidden)
        return y + hidden

    eager, net = twins(Loop(Revealing, body))
    assert_same_step(net, eager, batch())


@pytest.mark.parametrize("place", ["input", "output"])
def test_layers_that_hook_a_tensor(place):
    net = stack(depth=3)
    for layer in net:
        if place == "input":
            layer.register_forward_pre_hook(lambda module, args: triple_gradient(args[0]))
        else:
            layer.register_forward_hook(lambda module, args, y: triple_gradient(y))
    eager, net = twins(nn.Sequential(Layer(), net))
    assert_same_step(net, eager, batch())


def test_hooks_before_and_after_a_stack_leave_its_layers_reused(traced, texts):
    class Hooked(Loop):
        def forward(self, x):
            triple_gradient(x := x.sin())
            triple_gradient(y := super().forward(x).sin())
            return y

    eager, net = twins(Hooked(Layer, lambda model, index, layer, x: layer(x)))
    assert_same_step(net, eager, batch())
    assert (traced, texts[0].count("call_forward")) == (["0", "1"], 5)


def test_stacks_inside_layers(traced):
    eager, net = twins(stack(lambda: stack(depth=3), depth=4))
    assert_same_step(net, eager, batch())
    assert len(traced) == 4
    other_shift(net[3][2])
    other_shift(eager[3][2])
    assert_same_step(net, eager, batch())


def test_checkpointed_layers(traced):
    class Checkpointed(Layer):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    eager, net = twins(stack(Checkpointed))
    assert_same_step(net, eager, batch())
    assert traced == ["0", "1"]


def test_layers_that_the_loop_checkpoints(traced, texts):
    def body(model, index, layer, x):
        return checkpoint(layer, x, use_reentrant=False) if index < 4 else layer(x)

    eager, net = twins(Loop(Layer, body))
    assert_same_step(net, eager, batch())
    assert traced == ["0", "1", "4"]
    assert "recompute" in texts[0]


def test_autocast_around_some_layers():
    def body(model, index, layer, x):
        with torch.autocast("cpu", enabled=index in (1, 2, 4)):
            return layer(x)

    eager, net = twins(Loop(Layer, body))
    x = batch()
    torch.testing.assert_close(net(x), eager(x), atol=0.02, rtol=0.02)
    assert not torch.allclose(net(x), nn.Sequential(*eager.layers)(x), atol=1e-4, rtol=1e-4)


def test_each_layer_draws_its_own_dropout_mask():
    class Dropped(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Dropout(0.5))

    x = torch.ones(4000, requires_grad=True)
    y = hotpass.compile(stack(Dropped, depth=3))(x)
    y.sum().backward()
    assert 0.09 < (y != 0).float().mean() < 0.16
    torch.testing.assert_close(x.grad, y)


def test_second_derivative_through_layers():
    def curvature(net, x):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), list(net.parameters()))

    eager, net = twins(stack().double())
    x = batch().double()
    torch.testing.assert_close(curvature(net, x), curvature(eager, x))


def test_layer_with_an_untraceable_call_compiles_once_around_it():
    extension = torch.compiler.disable(lambda x: x.cumsum(-1))

    class Broken(Layer):
        def forward(self, x):
            return extension(self.linear(x).sin()).tanh()

    eager, net = twins(stack(Broken, depth=12))
    assert_same_step(net, eager, batch())
    assert graphs() == 2
