"""Layers that are only nearly alike, or that change state, are still traced once."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from frontend import assert_same_step, graphs, step, twins
from ranks.pool import pool  # noqa: F401
from test_layer_guards import trace_only
from test_layer_reuse import WIDTH, Layer, Loop, batch, stack
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.checkpoint import checkpoint

import hotpass
from hotpass._lowering import core

FIRST_TWO = ["0", "1"]


def with_rates(use, rates=(0.1, 0.2, 0.3, 0.4, 0.5)):
    class Rated(Layer):
        def forward(self, x):
            return use(self, super().forward(x))

    net = stack(Rated, len(rates))
    for layer, rate in zip(net, rates, strict=True):
        layer.rate = rate
    return net


def drop_path(x, rate, training=True):
    if rate == 0.0 or not training:
        return x
    keep = 1 - rate
    mask = x.new_empty(x.shape[0], 1).bernoulli_(keep)
    if keep > 0.0 and training:
        mask.div_(keep)
    return x * mask


UNDERSTOOD = {
    "arithmetic": lambda layer, x: (layer.rate * x + x / (1 + layer.rate**2)).sub(layer.rate),
    "subtrahend": lambda layer, x: torch.mul(layer.rate - x, other=layer.rate),
    "checkpointed": lambda layer, x: checkpoint(
        lambda y: y.sin() * layer.rate, x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", UNDERSTOOD)
def test_layers_that_differ_in_a_float(use, traced, texts, device):
    eager, net = twins(with_rates(UNDERSTOOD[use]).to(device))
    x = torch.randn(16, WIDTH, device=device, requires_grad=True)
    for _ in range(1 if device == "cpu" else 6):  # by then a GPU replays a CUDA graph
        assert_same_step(net, eager, x)
    assert traced == FIRST_TWO
    assert texts[0].count("call_forward") == 5


@pytest.mark.parametrize(
    "use",
    [lambda layer, x: drop_path(x, layer.rate), lambda layer, x: F.dropout(x, p=layer.rate)],
    ids=["drop path", "dropout"],
)
def test_each_layer_drops_at_its_own_rate(use, traced, texts):
    class Dropping(nn.Sequential):
        def forward(self, x):
            return use(self, self[0](x))

    rates = [0.0, 0.1, 0.3, 0.5, 0.7, 0.9]
    layers = nn.ModuleList(Dropping(nn.Tanh()) for _ in rates)
    for layer, rate in zip(layers, rates, strict=True):
        layer.rate = rate
    x = torch.ones(4000, 1, requires_grad=True)
    outputs = hotpass.compile(lambda x: [layer(x) for layer in layers])(x)
    for y, rate in zip(outputs, rates, strict=True):
        assert (y == 0).float().mean() == pytest.approx(rate, abs=0.04)
        torch.testing.assert_close(y.max().item(), math.tanh(1) / (1 - rate), atol=1e-5, rtol=1e-5)
        (gradient,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        torch.testing.assert_close(gradient, y / math.tanh(1) * (1 - math.tanh(1) ** 2))
    assert traced == ["0", "1", "2"]
    assert texts[0].count("call_forward") == 5


# Each gives the first two layers one graph but for the float, and the fourth another.
OTHER_USES = {
    "branch": lambda layer, x: x * layer.rate if layer.rate < 0.35 else x.cos(),
    "derived branch": lambda layer, x: x.cos() if 2 * layer.rate - 0.8 == 0 else x * layer.rate,
    "or": lambda layer, x: x * ((layer.rate - 0.4) or 3.0),
    "int": lambda layer, x: x.roll(int(layer.rate * 3), -1) * layer.rate,
    "math": lambda layer, x: x * math.floor(layer.rate * 3),
    "max": lambda layer, x: x * max(layer.rate, 0.35),
    "lookup": lambda layer, x: x * {0.4: 2}.get(layer.rate, 1),
    "other operator": lambda layer, x: F.leaky_relu(x, layer.rate),
    "constant tensor": lambda layer, x: x * int((torch.tensor(3.0) * layer.rate).item()),
    "cond": lambda layer, x: (
        torch.cond(x.sum() > -99, lambda: x * layer.rate, lambda: x + 1)
        if torch.compiler.is_compiling()
        else x * layer.rate
    ),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_other_uses_of_a_float_tell_layers_apart(use):
    eager, net = twins(with_rates(OTHER_USES[use]))
    x = batch()
    with torch.no_grad():
        torch.testing.assert_close(net(x), eager(x))


def test_floats_that_keep_changing_stop_recompiling():
    plain = with_rates(lambda layer, x: x * layer.rate).double()
    eager, net = twins(plain)
    for factor in (1, 2, 3, 4):
        for layer in (*plain, *eager):
            layer.rate *= factor
        assert_same_step(net, eager, batch().double())
    assert graphs() == 2


def test_float_keeps_its_precision_beside_bfloat16(device):
    class Scaling(nn.Sequential):
        def forward(self, x):
            return self[0](x) * self.rate

    layers = nn.ModuleList(Scaling(nn.Identity()) for _ in range(4))
    for index, layer in enumerate(layers):
        layer.rate = 1.0019 + index / 7
    x = torch.randn(512, device=device, dtype=torch.bfloat16)
    outputs = hotpass.compile(lambda x: [layer(x) for layer in layers])(x)
    torch.testing.assert_close(outputs, [layer(x) for layer in layers], atol=0, rtol=0)


@pytest.mark.parametrize("use", [torch.mul, drop_path])
def test_layers_share_kernels_whatever_their_floats(use):
    def kernels(rates):
        net = hotpass.compile(with_rates(lambda layer, x: use(x, layer.rate), rates))
        step(net, batch())
        return len(hotpass.explain(net)._facts.graphs[0].code)

    assert kernels([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]) == kernels([0.1, 0.2, 0.3, 0.4])


def flattened(net):
    flat = nn.utils.parameters_to_vector(net.parameters()).detach()
    nn.utils.vector_to_parameters(flat, net.parameters())
    return net


def test_weights_that_are_views_of_one_buffer(traced, texts):
    eager, net = twins(flattened(stack()))
    assert_same_step(net, eager, batch())
    assert (traced, texts[0].count("call_forward")) == (FIRST_TWO, 5)


@pytest.mark.parametrize(
    "look",
    [lambda bias: bias.storage_offset() // 50, lambda bias: bias.as_strided([WIDTH], [1], 1)],
    ids=["offset", "as_strided"],
)
def test_layer_that_looks_at_the_flat_buffer(look):
    class Looking(Layer):
        def forward(self, x):
            return super().forward(x) + look(self.linear.bias)

    net, x = flattened(stack(Looking)), batch()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(lambda x: net(x), backend=trace_only)(x), net(x))


class Averaging(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        y = super().forward(x) * (1 + self.mean.clone())
        self.mean.mul_(0.5).add_(y.detach().mean(0))
        return y


class Reassigning(Averaging):
    def forward(self, x):
        y = Layer.forward(self, x) + self.mean
        self.mean = 0.5 * self.mean + y.detach().mean(0)
        return y


def normalised():
    return nn.Sequential(Layer(), nn.BatchNorm1d(WIDTH))


@pytest.mark.parametrize("kind", [normalised, Averaging, Reassigning])
def test_layers_that_update_buffers(kind, traced, texts, device):
    eager, net = twins(stack(kind).to(device, torch.double))
    for _ in range(2 if device == "cpu" else 6):
        assert_same_step(net, eager, x := batch(6).to(device, torch.double))
    assert (traced, texts[0].count("call_forward")) == (FIRST_TWO, 5)
    with torch.no_grad():
        torch.testing.assert_close(net(x), eager(x))
    torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))


def test_frozen_layers_update_their_buffers():
    eager, net = twins(nn.Sequential(stack(normalised).requires_grad_(False), Layer()).double())
    assert_same_step(net, eager, batch(6).detach().double())
    torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))


def test_layers_whose_outputs_are_unused_still_update_their_buffers():
    eager, net = twins(Loop(normalised, lambda model, index, layer, x: (layer(x), x * 2)[1]))
    assert_same_step(net, eager, batch(6))
    torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))


def test_stacks_inside_stages_that_differ(texts):
    stages = nn.Sequential(stack(normalised, 3), stack(Averaging, 4))
    eager, net = twins(stages.double())
    assert_same_step(net, eager, batch(6).double())
    torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))
    assert texts[0].count("call_forward") == 7


def test_layers_in_several_containers_share_one_trace(traced, texts):
    class Stage(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.layers, self.depth = nn.ModuleList(normalised() for _ in range(depth)), depth

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x / self.depth

    eager, net = twins(nn.Sequential(Layer(), *map(Stage, (1, 3, 2, 2, 2))).double())
    for _ in range(2):
        assert_same_step(net, eager, batch(6).double())
        torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))
        for model in (net, eager):  # in a layer that was not traced, of a stage that was not
            model[5].layers[1][0].shift = 2
    assert traced[:6] == ["1", "0", "2", "0", "3", "4"]


def test_restart_with_floats_and_buffers_uses_the_trace_cache():
    def make(last):
        torch.manual_seed(0)
        rated = with_rates(lambda layer, x: x * layer.rate, (0.1, 0.2, 0.3, last))
        return nn.Sequential(rated, stack(normalised, 3)).double()

    cached = []
    for last in (0.4, 0.4, 0.5):
        torch._dynamo.reset()
        eager, net = twins(make(last))
        assert_same_step(net, eager, batch(6).double())
        torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))
        cached.append(hotpass.explain(net)._facts.graphs[0].from_cache)
    assert cached == [False, True, False]


def test_layers_that_update_one_buffer_in_turn():
    net = stack(Averaging)
    for layer in net[2:]:
        layer.mean = net[2].mean
    eager, net = twins(net)
    assert_same_step(net, eager, batch())
    torch.testing.assert_close(list(net.buffers()), list(eager.buffers()))


def test_second_derivative_through_batch_norm():
    def curvature(net, x):
        (slope,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(net.parameters())), [*net.buffers()]

    eager, net = twins(stack(normalised, 3).double())
    x = batch(6).double()
    torch.testing.assert_close(curvature(net, x), curvature(eager, x))


def closure_over(layer):
    def call(*inputs):
        return layer(*inputs)

    return call


CHECKPOINTED = {
    "__call__": lambda layer: layer.__call__,
    "forward": lambda layer: layer.forward,
    "partial": lambda layer: functools.partial(layer.__call__),
    "closure": closure_over,
}


@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_ways_to_checkpoint_a_layer(kind, traced, texts):
    def body(model, index, layer, x):
        return checkpoint(CHECKPOINTED[kind](layer), x, use_reentrant=False)

    eager, net = twins(Loop(Layer, body))
    assert_same_step(net, eager, batch())
    assert (traced, texts[0].count("call_forward")) == (FIRST_TWO, 5)


def test_checkpointed_closures_that_differ():
    def body(model, index, layer, x):
        scale = 1 + (index == 3)
        return checkpoint(lambda y: layer(y) * scale, x, use_reentrant=False)

    eager, net = twins(Loop(Layer, body))
    assert_same_step(net, eager, batch())


COLLECTED = []


class Manager:
    def __init__(self):
        self.total = 0.0

    def add(self, loss):
        self.total = self.total + loss


MANAGER = Manager()


def into_dict(layer, state, loss):
    state["loss"] = state["loss"] + loss


def into_attribute(layer, state, loss):
    state.total += loss


def own_attribute(layer, state, loss):
    layer.loss = loss


def emptied(collection):
    collection.clear()
    return collection


def reset(manager):
    manager.total = 0.0
    return manager


def looks_at_list(layer, state, loss):
    state.append(loss * (2 if len(state) == 4 else 1))


def looks_at_list_natively(layer, state, loss):
    state.append(loss + torch.stack([loss, *state]).sum())


# How the model starts the loss, how a layer adds to it, and how the model reads it.
LOSSES = {
    "list": (list, lambda layer, state, loss: state.append(loss), lambda net, s: sum(s)),
    "global list": (
        lambda: emptied(COLLECTED) and None,
        lambda layer, state, loss: COLLECTED.append((loss, None)),
        lambda net, state: sum(loss for loss, _ in COLLECTED),
    ),
    "dict": (lambda: {"loss": 0.0}, into_dict, lambda net, state: state["loss"]),
    "attribute": (Manager, into_attribute, lambda net, state: state.total),
    "global object": (
        lambda: reset(MANAGER),
        lambda layer, state, loss: MANAGER.add(loss),
        lambda net, state: MANAGER.total,
    ),
    "own": (lambda: None, own_attribute, lambda net, s: sum(layer.loss for layer in net.layers)),
    "length": (list, looks_at_list, lambda net, state: sum(state)),
    "contents": (list, looks_at_list_natively, lambda net, state: sum(state)),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_layers_that_add_to_an_auxiliary_loss(kind, traced):
    start, add, total = LOSSES[kind]

    class Regularised(Layer):
        def forward(self, x, state):
            y = super().forward(x)
            add(self, state, y.square().mean())
            return y

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Regularised() for _ in range(6))

        def forward(self, x):
            state = start()
            for layer in self.layers:
                x = layer(x, state)
            return x + total(self, state)

    eager, net = twins(Model().double())
    assert_same_step(net, eager, batch().double())
    assert len(traced) == {"own": 2, "length": 6, "contents": 6}.get(kind, 3)
    assert_same_step(net, eager, batch().double())


def test_layer_that_reads_what_an_earlier_one_has_stored():
    class Storing(Layer):
        def forward(self, x):
            self.last = y = super().forward(x)
            return y * (2 if hasattr(third, "last") else 1)

    net, x = stack(Storing), batch()
    third = net[2]
    got = hotpass.compile(lambda x: net(x))(x)
    for layer in net:
        del layer.last
    torch.testing.assert_close(got, net(x))


class Quantised(torch.Tensor):
    """Eight-bit weights, wrapped as quantisation libraries wrap them."""

    def __new__(cls, codes, scale, zero):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale, zero):
        self.codes, self.scale, self.zero = codes, scale, zero

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.zero

    @staticmethod
    def __tensor_unflatten__(parts, zero, sizes, strides):
        return Quantised(parts["codes"], parts["scale"], zero)

    def __repr__(self):
        return "Quantised"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        def plain(x):
            return (x.codes - x.zero) * x.scale if isinstance(x, cls) else x

        if op in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            result = cls(op(args[0].codes), args[0].scale.detach(), args[0].zero)
            return return_and_correct_aliasing(op, args, kwargs or {}, result)
        return op(*map(plain, args), **(kwargs or {}))


def test_quantised_weights(traced, texts):
    net = stack(depth=6)
    for index, layer in enumerate(net):
        codes = torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8)
        weight = Quantised(codes, torch.rand(1) / 9, zero=2 * (index == 4))
        layer.linear.weight = nn.Parameter(weight, requires_grad=False)
    compiled, x = hotpass.compile(lambda x: net(x)), batch()
    got, want = (torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, net))
    torch.testing.assert_close(got, want)
    assert (traced, texts[0].count("call_forward")) == (["0", "1", "4"], 5)


@pytest.mark.parametrize("passes_dtensors", [False, True])
def test_tensor_parallel_layers(pool, passes_dtensors):  # noqa: F811
    for traced, opaque_calls in pool.run(2, trains_tensor_parallel, passes_dtensors):
        assert traced <= 3 <= opaque_calls  # of 4, of which the first may get another input


def trains_tensor_parallel(passes_dtensors):
    from torch.distributed import tensor as dt
    from torch.distributed.tensor import parallel

    def sharded():
        torch.manual_seed(0)
        net = stack(
            lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)), 4
        )
        for layer in net:
            plan = {
                "0": parallel.SequenceParallel(sequence_dim=0),
                "1": parallel.ColwiseParallel(input_layouts=dt.Shard(0)),
                "2": parallel.RowwiseParallel(
                    output_layouts=dt.Shard(0), use_local_output=not passes_dtensors
                ),
            }
            parallel.parallelize_module(layer, mesh, plan)
        return net

    def results(net, compile):
        def function(x):
            y = net(x * 1)
            return (y.to_local() if passes_dtensors else y).square().sum()

        torch.manual_seed(mesh.get_rank())
        compiled, x = compile(function), batch(4)
        compiled(dt.DTensor.from_local(x, mesh, [dt.Shard(0)]) if passes_dtensors else x).backward()
        gradients = [weight.grad for weight in net.parameters()]
        return (
            compiled,
            [g.placements for g in gradients],
            [x.grad, *(g.to_local() for g in gradients)],
        )

    torch._dynamo.reset()
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    seen, executable = [], core.Executable
    with mock.patch.object(
        core, "Executable", lambda text, *rest: seen.append(text) or executable(text, *rest)
    ):
        compiled, placements, values = results(sharded(), hotpass.compile)
    _, eager_placements, eager_values = results(sharded(), lambda function: function)
    assert placements == eager_placements
    torch.testing.assert_close(values, eager_values)
    (graph,) = hotpass.explain(compiled)._facts.graphs
    return graph.layers[0].traced, seen[0].count("call_forward")


def test_block_mask(traced):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 16)

        def forward(self, x, mask):
            return x + flex_attention(self.linear(x), x, x, block_mask=mask)

    def function(x, mask):
        for layer in layers:
            x = layer(x, mask)
        return x

    layers, documents = nn.ModuleList(Attending() for _ in range(5)), torch.arange(8) // 3
    mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], 1, 1, 8, 8, "cpu")
    x = torch.randn(1, 1, 8, 16)
    with torch.no_grad():
        got = hotpass.compile(function)(x, mask)
        assert traced == FIRST_TWO
        torch.testing.assert_close(got, function(x, mask))
