"""`with torch.device(...)` stays in the graph, and gives its device to the same calls as eager."""

import pytest
import torch
from frontend import assert_same_function, graphs, through_backend
from torch import nn
from torch.overrides import TorchFunctionMode

import hotpass


def where(*tensors):
    return [tensor.device.type for tensor in tensors]


def nested_blocks(x):
    with torch.device("meta") as entered:
        found = where(torch.ones(2), torch.tensor([1]), torch.empty(2, device=None))
        found += where(torch.ones(2, device="cpu"), torch.ones_like(x), x.new_ones(2))
        with torch.device(x.device):
            x = x + torch.arange(4)
        found += [*where(torch.zeros(2)), entered.type, torch.get_default_device().type]
    return x, found + where(torch.zeros(2))


def left_by_an_exception(x):
    try:
        with torch.device("meta"):
            raise KeyError
    except KeyError:
        return x + 1, where(torch.zeros(2))


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.ones and "device" not in (kwargs or {}):
            return function(*args, device="cpu")
        return function(*args, **kwargs or {})


def under_another_mode(x):
    with torch.device("meta"), OnTheCpu():
        found = where(torch.ones(2), torch.zeros(2))
    return x + 1, found


def with_a_break(x):
    with torch.device("meta"):
        found = where(torch.ones(2))
        x = x + 1
        torch._dynamo.graph_break()
        found += where(torch.ones(2))
    return x + 1, found + where(torch.ones(2))


def call_with_a_break(x):
    with torch.device("cpu"):
        x, found = with_a_break(x + torch.ones(4))
    return x, found + where(torch.ones(2))


@torch.compiler.allow_in_graph
def untraced_ones():
    return torch.ones(2)


def untraced_factories(x):
    with torch.device("meta"):
        found = where(untraced_ones(), torch.signal.windows.hann(4))
    return x + 1, found


def assert_same(compiled, function, x):
    (got, got_devices), (want, want_devices) = compiled(x), function(x)
    torch.testing.assert_close(got, want)
    assert got_devices == want_devices


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
@pytest.mark.parametrize("function", [nested_blocks, left_by_an_exception, under_another_mode])
def test_block_keeps_one_graph(function, compile, device):
    assert_same(compile(function, fullgraph=True), function, torch.randn(4, device=device))


@pytest.mark.parametrize("function", [with_a_break, call_with_a_break, untraced_factories])
def test_block_holds_across_a_graph_break(function):
    assert_same(hotpass.compile(function), function, torch.randn(4))
    assert where(torch.ones(2)) == ["cpu"]


def test_block_overrides_one_around_the_call():
    compiled, x = hotpass.compile(nested_blocks), torch.randn(4)
    with torch.device("meta"):
        assert_same(compiled, nested_blocks, x)
    assert_same(compiled, nested_blocks, x)


def test_device_that_is_an_argument_is_guarded():
    @hotpass.compile
    def function(x, device):
        with device:
            return x + 1, where(torch.ones(2))

    for name in ("meta", "cpu"):
        assert function(torch.ones(2), torch.device(name))[1] == [name]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.device(x.device):
            return x * torch.arange(4)

    @staticmethod
    def backward(ctx, gradient):
        outside = torch.ones(())
        with torch.device(gradient.device):
            return gradient * torch.arange(4) * (2 if outside.is_meta else 1)


def test_custom_function_has_blocks_and_its_backward_is_outside_the_callers(device):
    def function(x):
        with torch.device("meta"):
            return Scale.apply(x)

    assert_same_function(function, torch.randn(4, device=device, requires_grad=True))
    assert graphs() == 1


def test_hook_runs_outside_the_block():
    def function(x):
        y = x * 2
        with torch.device("meta"):
            y.register_hook(lambda gradient: gradient * (2 if torch.ones(()).is_meta else 3))
        return y + 1

    assert_same_function(function, torch.randn(4, requires_grad=True))


def test_layer_is_not_reused_under_another_device():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if torch.ones(()).is_meta else 3)

    layers = nn.ModuleList(Layer(4, 4) for _ in range(6))

    def function(x):
        for index, layer in enumerate(layers):
            with torch.device("meta" if index > 3 else "cpu"):
                x = layer(x)
        return x

    assert_same_function(function, torch.randn(2, 4), fullgraph=True)
