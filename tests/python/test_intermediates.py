"""An output that its graph also uses has the gradient from all its uses, as in eager."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from frontend import through_backend
from torch import nn

import hotpass
from hotpass._runtime.eager_rerun import Rerun


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, x):
        states = []
        for layer in self.layers:
            x, inner = layer(x)
            states += [inner, x]
        return x.square().sum(), states


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        inner = self.up(x).tanh()
        return x + self.down(inner), inner


def scaled_by_hooks(loss, states):
    seen = []
    for number, state in enumerate(states):
        state.register_hook(lambda g, number=number: seen.append((number, g * 1)) or g * 0.5)
    (loss + states[3].sum()).backward()
    return dict(seen), len(seen)


def kept_by_a_hook(loss, states):
    seen = []
    states[2].register_hook(seen.append)
    loss.backward()
    return seen, type(seen[0]) is torch.Tensor


def replaced_by_a_hook(loss, states):
    zeros = torch.zeros_like(states[3])
    states[3].register_hook(lambda g: zeros)
    states[5].register_hook(lambda g: g * 100).remove()
    del states[:]
    loss.backward()


def hook_with_only_outside_uses(loss, states):
    states[3].register_hook(lambda g: g * 3)
    states[7].register_hook(lambda g: g * 100)
    loss.register_hook(lambda g: g * 100)
    states[3].sin().sum().backward()


def retained(loss, states):
    for state in states:
        state.retain_grad()
    states[1].register_hook(lambda g: g * 2)
    (loss + states[1].sum()).backward()
    return [state.grad for state in states]


def named_as_an_input(loss, states):
    loss.backward(inputs=[states[2]])
    return states[2].grad


def gradient_then_backward(loss, states):
    slopes = torch.autograd.grad(loss + states[1].sum(), [states[1], states[4]])
    states[1].backward(slopes[0])
    return slopes


def unused_gradient(loss, states):
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(states[1].sum(), states[4], retain_graph=True)
    return torch.autograd.grad(states[1].sum(), states[4], allow_unused=True)


def penalised(loss, states):
    (slope,) = torch.autograd.grad(loss, states[3], create_graph=True)
    (curvature,) = torch.autograd.grad(slope.square().sum(), states[3], retain_graph=True)
    (loss + slope.square().mean()).backward()
    return slope, curvature


def assert_same_use(use, model, compile, *inputs):
    def run(callee):
        model.zero_grad()
        return use(*callee(*inputs)), [p.grad for p in model.parameters()]

    torch.testing.assert_close(run(compile(lambda *args: model(*args))), run(model))


@pytest.mark.parametrize(
    "use",
    [
        scaled_by_hooks,
        kept_by_a_hook,
        replaced_by_a_hook,
        hook_with_only_outside_uses,
        retained,
        named_as_an_input,
        gradient_then_backward,
        unused_gradient,
        penalised,
    ],
)
def test_hidden_states(use, device):
    assert_same_use(use, Net().to(device), hotpass.compile, torch.randn(2, 3, 4, device=device))


def test_gradient_by_a_state_and_a_weight_together():
    model = Net()

    def use(loss, states):
        states[5].register_hook(lambda g: g * 2)
        return torch.autograd.grad(loss, [states[2], model.layers[0].up.weight])

    assert_same_use(use, model, through_backend, torch.randn(3, 4))


class Pooled(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        first, total = hidden[:, 0], torch.zeros(2)
        total[1] = first.square().sum()
        return total.sum() + hidden.mean(), [hidden, first]


def test_view_that_is_used_through_a_write():
    def hooked(loss, states):
        states.pop().register_hook(lambda g: g * 3)
        loss.backward()

    def asked(loss, states):
        return torch.autograd.grad(loss + states[1].sum(), states)

    def kept(loss, states):
        states[1].retain_grad()
        (loss + states[1].sum()).backward()
        return states[1].grad

    for use in (hooked, asked, kept):
        assert_same_use(use, Pooled(4, 4), hotpass.compile, torch.randn(3, 4))
    loss, states = hotpass.compile(Pooled(4, 4))(torch.randn(3, 4))
    with pytest.raises(RuntimeError, match="cannot add up its uses"):
        hooked(loss + states[1].sum(), states)


def test_step_that_reads_no_such_gradient_is_not_run_again(monkeypatch):
    monkeypatch.setattr(Rerun, "repeat", lambda *args: pytest.fail("it ran in eager"))
    model = Net()

    def use(loss, states):
        calls = []
        for state in states:
            state.register_hook(lambda g: calls.append(1) or g)  # as FSDP's do
        return torch.autograd.grad(loss, list(model.parameters())), len(calls)

    assert_same_use(use, model, hotpass.compile, torch.randn(3, 4))


def test_hook_after_dropout_sees_the_mask_that_forward_drew():
    def function(x):
        hidden = x.exp()
        return F.dropout(hidden, 0.5), hidden

    out, hidden = hotpass.compile(function)(torch.randn(64, requires_grad=True))
    assert torch.equal(torch.autograd.grad(out.sum(), hidden)[0], (out != 0) * 2.0)


def test_call_that_cannot_be_repeated_raises():
    with torch.autograd.graph.save_on_cpu():
        loss, states = hotpass.compile(Net())(torch.randn(3, 4))
    states[0].register_hook(lambda g: g * 2)
    with pytest.raises(RuntimeError, match="both returns and uses"):
        loss.backward()


@pytest.mark.parametrize("used", range(3))
def test_zeros_and_none_for_unused_outputs(used):
    def function(a, b, c):
        return a.floor() + c, b.round() * 2, b.sin()

    def gradients(function):
        inputs = [torch.ones(3, requires_grad=True) for _ in range(3)]
        function(*inputs)[used].sum().backward()
        return [x.grad for x in inputs]

    torch.testing.assert_close(gradients(hotpass.compile(function)), gradients(function))


def test_output_that_sends_no_gradient_back_still_requires_one():
    x = torch.randn(4, requires_grad=True)
    count = hotpass.compile(lambda x: torch.linalg.vector_norm(x, 0))(x)
    count.backward()
    assert count == 4 and x.grad is None


def test_backward_of_an_unused_output_writes_nothing(monkeypatch):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.save_for_backward(count)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].add_(1)
            return gradient * 2, None

    monkeypatch.delenv("HOTPASS_STRICT")
    compiled = hotpass.compile(lambda x, count: (x.sin(), Counted.apply(x, count)))
    x, count = torch.ones(3, requires_grad=True), torch.zeros(())
    with pytest.warns(hotpass.FallbackWarning, match="side effect"):
        compiled(x, count)[0].sum().backward()
    assert count == 0
    compiled(x, count)[1].sum().backward()
    assert count == 1


@pytest.fixture(scope="module")
def shard():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield functools.partial(
        DTensor.from_local, device_mesh=init_device_mesh("cpu", (1,)), placements=[Shard(0)]
    )
    dist.destroy_process_group()


def two_heads(a, b):
    logits = a.sin()
    return logits.square().mean(), logits, b.cos()


@pytest.mark.parametrize("used", range(3))
def test_unused_dtensor_outputs(used, shard):
    def gradients(function):
        weights = [shard(x).requires_grad_() for x in given]
        function(*weights)[used].sum().backward()
        return [None if weight.grad is None else weight.grad.to_local() for weight in weights]

    given = torch.randn(2, 6, 8)
    torch.testing.assert_close(gradients(hotpass.compile(two_heads)), gradients(two_heads))


def test_dtensor_that_is_made_of_plain_inputs_is_returned_as_one(shard):
    x = torch.randn(6, 8)
    assert type(hotpass.compile(lambda x: shard(x.sin()))(x)) is type(shard(x))


def test_hook_on_a_dtensor_that_is_also_used_raises_if_it_reads(shard):
    inputs = [shard(torch.randn(6, 8)).requires_grad_() for _ in range(2)]
    loss, logits, _ = hotpass.compile(two_heads)(*inputs)
    logits.register_hook(lambda g: g)
    loss.backward(retain_graph=True)
    logits.register_hook(lambda g: g * 2)
    with pytest.raises(RuntimeError, match="both returns and uses"):
        loss.backward()


def test_dtensor_of_changing_size_crosses_a_graph_break(shard):
    from torch.distributed.tensor import Shard

    def f(x):
        y = shard(x) * 2
        torch._dynamo.graph_break()
        return y.sin()

    compiled = hotpass.compile(f)
    for rows in (3, 5, 6):
        x = torch.randn(rows, 4, requires_grad=True)
        results = [g(x) for g in (compiled, f)]
        assert results[0].placements == (Shard(0),)
        torch.testing.assert_close(*(torch.autograd.grad(y.to_local().sum(), x) for y in results))
