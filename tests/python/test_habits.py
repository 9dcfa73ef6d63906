"""Training habits, beyond the samples in cases/habits.py."""

import gc
import weakref

import pytest
import torch
from frontend import assert_same_step, graphs, through_backend, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotpass
from hotpass._runtime import kernels


def penalty_gradients(net, x, function=None):
    net.zero_grad()
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad((function or net)(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [x.grad, *(p.grad for p in net.parameters()), *net.buffers()]


def test_second_derivative_through_batch_norm_updates_statistics_once():
    eager, net = twins(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh()).double())
    x = torch.randn(5, 4, dtype=torch.float64)
    torch.testing.assert_close(penalty_gradients(net, x), penalty_gradients(eager, x))


def test_second_derivative_when_one_input_comes_from_another():
    def curvature(function):
        x = torch.linspace(0, 1, 5, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x, x.exp()).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)

    def function(a, b):
        return (a * b).sin()

    torch.testing.assert_close(curvature(hotpass.compile(function)), curvature(function))


def test_views_are_returned_as_views_and_can_be_differentiated_twice():
    def function(x):
        y = x.sin()
        return y, y[1:, ::2], x.t()[1], x.view(-1), x[0].detach()

    def run(function, start):
        table = torch.linspace(0, 1, 24).view(6, 4).requires_grad_()
        outputs = function(table[start : start + 3])
        loss = sum((output**3).sum() for output in outputs)
        (slope,) = torch.autograd.grad(loss, table, create_graph=True)
        starts = [output.data_ptr() - table.data_ptr() for output in outputs[2:]]
        shared = outputs[1].data_ptr() - outputs[0].data_ptr()
        return outputs, starts, shared, slope, torch.autograd.grad(slope.sum(), table)

    compiled = hotpass.compile(function)
    for start in (0, 2, 3):
        torch.testing.assert_close(run(compiled, start), run(function, start))


class Noisy(nn.Module):
    """Returns its noise beside its result, or else takes it."""

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(6, 6), nn.Dropout(0.3)

    def forward(self, x, noise=None):
        if noise is None:
            ones = torch.ones_like(x.t()).t()
            noise = self.dropout(ones) + torch.randn_like(x) * checkpointed(self.dropout, ones)
        return (self.linear(x) * noise).tanh(), noise


class NoisyStack(nn.ModuleList):
    def forward(self, x, noises=(None,) * 3):
        drawn = []
        for layer, given in zip(self, noises, strict=True):
            x, noise = layer(x, given)
            drawn.append(noise)
        return x, drawn


def checkpointed(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_second_derivative_uses_the_random_numbers_of_forward(compile, device):
    eager, net = twins(NoisyStack(Noisy() for _ in range(3)).to(device), compile)
    x, noises = torch.randn(37, 6, device=device), []

    def drawing(x):
        y, noises[:] = net(x)
        torch.rand(3, device=device)
        return y

    got = penalty_gradients(net, x, drawing)
    torch.testing.assert_close(got, penalty_gradients(eager, x, lambda x: eager(x, noises)[0]))

    torch.manual_seed(1)
    drawing(x)
    following = torch.rand(3, device=device)
    torch.manual_seed(1)
    penalty_gradients(net, x, drawing)
    assert torch.equal(torch.rand(3, device=device), following)


def test_second_derivative_is_refused_with_a_remedy_that_works():
    net = hotpass.compile(nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Tanh()))
    with torch.autograd.graph.save_on_cpu():
        with pytest.raises(RuntimeError, match="force_eager"):
            penalty_gradients(net, torch.randn(5, 4))
        with torch.compiler.set_stance("force_eager"):
            assert penalty_gradients(net, torch.randn(5, 4))[0].isfinite().all()


@pytest.mark.parametrize("noise", [torch.rand_like, nn.functional.dropout])
def test_second_derivative_has_the_numbers_that_follow_an_unused_draw(noise):
    def function(x):
        noise(x.detach().repeat(30))
        drawn = noise(x.detach())
        return (x * drawn).sin(), drawn

    x = torch.ones(30, requires_grad=True)
    y, drawn = hotpass.compile(function)(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()
    torch.testing.assert_close(x.grad, -drawn.square() * drawn.sin())


def test_second_derivative_is_refused_if_the_rerun_makes_more_draws():
    def function(x):
        y = nn.functional.dropout(x).sin()
        torch.rand_like(x)
        return y

    x = torch.ones(30, requires_grad=True)
    (slope,) = torch.autograd.grad(hotpass.compile(function)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="random draw unused"):
        slope.sum().backward()


def test_backward_that_fails_to_compile_runs_eagerly_with_one_warning(monkeypatch):
    def function(x):
        dropped = nn.functional.dropout(x)
        return dropped.square().sum(), dropped

    def fail(*args):
        raise RuntimeError("no registers left")

    compiled, x = hotpass.compile(function), torch.ones(50, requires_grad=True)
    compiled(x)[0].backward()
    monkeypatch.setenv("HOTPASS_STRICT", "0")
    monkeypatch.setattr(kernels, "load", fail)
    with pytest.warns(hotpass.FallbackWarning, match="no registers left") as warnings:
        for _ in range(2):
            _, dropped = compiled(x)
            torch.testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    assert len(warnings) == 1


def test_returned_view_sends_no_gradient_outside_the_slice_that_it_was_made_of():
    x = torch.ones(3, requires_grad=True)
    hotpass.compile(lambda x: x[:1].as_strided((2,), (1,)), dynamic=False)(x).sum().backward()
    assert x.grad.tolist() == [1, 0, 0]


def test_second_derivative_is_refused_after_an_input_is_overwritten():
    x, shift = torch.ones(3, requires_grad=True), torch.ones(3)
    y = hotpass.compile(lambda x, shift: (x + shift.cumsum(0) @ shift).exp())(x, shift)
    shift.zero_()
    with pytest.raises(RuntimeError, match=r"overwritten|modified by an inplace"):
        torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()


def test_inputs_are_released_by_backward():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = hotpass.compile(lambda w, x: (w + x).sum())(weight, x)
    loss.backward()
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_unused_output_gives_no_gradient_beside_outputs_that_overlap(compile):
    a, b = torch.ones(4, requires_grad=True), torch.zeros(4, requires_grad=True)
    tail, head, _ = compile(lambda a, b: ((c := a * 2)[1:], c[:2], b.sqrt()))(a, b)
    (tail.sum() + head.sum()).backward()
    assert (a.grad.tolist(), b.grad) == ([2, 4, 2, 2], None)


def test_output_can_be_written_in_place():
    x = torch.ones(2, 3, requires_grad=True)
    hotpass.compile(lambda x: (x * 2).t())(x).mul_(3).sum().backward()
    assert x.grad.tolist() == [[6] * 3] * 2


def test_class_redefined_twenty_times_still_compiles():
    for version in range(20):

        class Net(nn.Module):
            offset = version

            def forward(self, x):
                return x + self.offset

        assert hotpass.compile(nn.Sequential(Net()))(torch.zeros(())).item() == version
    assert graphs() == 20


def test_layers_compiled_one_by_one_share_their_graph():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    eager, net = twins(nn.Sequential(*(Layer(4, 4) for _ in range(3))), lambda net: net)
    for layer in net:
        hotpass.compile(layer)
    assert_same_step(net, eager, torch.randn(5, 4, requires_grad=True))
    assert graphs() == 1


def test_whole_training_step_can_be_compiled():
    def train(net, x):
        net(x).square().mean().backward()
        return [parameter.grad * 2 for parameter in net.parameters()]

    eager, net = twins(nn.Linear(4, 3), lambda net: net)
    x = torch.randn(5, 4)
    torch.testing.assert_close(hotpass.compile(train)(net, x), train(eager, x))


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_new_batch_sizes_and_lengths_need_no_second_trace(compile):
    eager, net = twins(nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.GELU()), compile)
    for shape in [(6, 6), (6, 11), (2, 3)]:
        assert_same_step(net, eager, torch.randint(0, 9, shape))
    assert graphs() == 1


def test_dynamic_false_fixes_every_size():
    function = hotpass.compile(lambda x: x.sum(), dynamic=False)
    assert [function(torch.ones(n)).item() for n in (3, 4)] == [3, 4]
    assert graphs() == 2


def test_other_backends_are_traced_as_before():
    hotpass.compile(lambda x: x + 1)(torch.ones(3))
    function = torch.compile(lambda x: x * 2, backend="eager")
    for size in (3, 4):
        function(torch.ones(size))
    assert graphs() == 3
