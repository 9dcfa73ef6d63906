"""What training loops do to parameters and gradients, sharded and in one process."""

import contextlib
import functools
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks.pool import pool  # noqa: F401
from ranks.training import whole
from torch import nn
from torch.distributed.checkpoint import state_dict as states

import hotpass

# ruff: noqa: F811


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(7, 1)  # which leaves a rank without a row
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x) * self.scale


def loss(model):
    return model(torch.randn(4, 7)).square().mean()


def accumulate(model, factor=1.0):
    with model.no_sync() if hasattr(model, "no_sync") else contextlib.nullcontext():
        (loss(model) * factor).backward()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def gradients(model):
    return [p.grad for p in model.parameters()]


def skips_a_bad_micro_batch(shard):
    model = shard(Small())
    optimizer = sgd(model)
    fused = torch.optim.SGD(model.parameters(), foreach=True)
    for clear in (
        optimizer.zero_grad,
        model.zero_grad,
        functools.partial(optimizer.zero_grad, set_to_none=False),
        functools.partial(fused.zero_grad, set_to_none=False),
        lambda: [parameter.grad.data.zero_() for parameter in model.parameters()],
    ):
        accumulate(model, float("nan"))
        clear()
        accumulate(model)
        loss(model).backward()
        optimizer.step()
    return model.parameters()


def changes_gradients_while_accumulating(shard):
    model = shard(Small())
    loss(model).backward()
    accumulate(model)
    model.head.weight.grad.mul_(3)
    model.head.bias.grad = None
    seen = [whole(model.layers[0][0].weight.grad).clone()]
    accumulate(model)
    seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    loss(model).backward()
    return [*seen, *gradients(model)]


def ends_an_epoch_while_accumulating(shard):
    model = shard(Small())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    for _ in range(2):
        accumulate(model)
        optimizer.step()
        optimizer.zero_grad()
    return model.parameters()


def freezes_while_accumulating(shard):
    model = shard(Small())
    accumulate(model)
    model.head.requires_grad_(False)
    loss(model).backward()
    return gradients(model)


def freezes_between_forward_and_backward(shard):
    model = shard(Small())
    first = loss(model)
    model.requires_grad_(False)
    with torch.no_grad():
        loss(model)
    model.layers.requires_grad_()
    first.backward()
    return gradients(model)


def steps_in_backward(shard):
    model = shard(Small())
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        loss(model).backward()
    return model.parameters()


def hooks_weights(shard):
    model, calls = Small(), []
    model.scale.register_hook(lambda gradient: gradient * 2)
    shard(model).head.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    node = torch.autograd.graph.get_gradient_edge(model.head.bias).node
    node.register_hook(lambda *unused: calls.append(1))
    accumulate(model)
    loss(model).backward()
    return [torch.tensor(len(calls)), *gradients(model)]


def hooks_a_weight_in_forward(shard):
    def hook(module, args):
        module.weight.register_hook(lambda gradient: gradient * 2)

    model = Small()
    model.head.register_forward_pre_hook(hook)
    loss(shard(model)).backward()
    return gradients(model)


class Scored(Small):
    def forward(self, x):
        y = super().forward(x)
        return y.square().mean(), y


def returns_an_intermediate(shard):
    model, calls = shard(Scored()), []
    for _ in range(2):
        value, y = model(torch.randn(4, 7))
        y.register_hook(lambda gradient: calls.append(1))
        value.backward()
    return [torch.tensor(len(calls)), *gradients(model)]


def names_the_inputs_of_backward(shard):
    model = shard(Small())
    decay = model.head.weight.square().sum()
    (loss(model) + whole(decay)).backward(inputs=[model.head.weight, *model.layers[0].parameters()])
    return gradients(model)


def asks_for_gradients(shard):
    model = shard(Small())
    model.head.weight.register_hook(lambda gradient: gradient * 2)
    x = torch.randn(4, 7, requires_grad=True)
    found = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    return [*found, *gradients(model)]


def writes_weights_between_forwards(shard):
    model, results = shard(Small()), []
    accumulate(model)
    model.head.weight.data.clamp_(-0.1, 0.1)
    loss(model).backward()
    with torch.no_grad():
        for parameter in (model.head.bias, model.layers[1][0].weight):
            results.append(loss(model))
            parameter.data.mul_(2)
        results.append(loss(model))
    return [*results, *gradients(model)]


def steps_between_forward_and_backward(shard):
    model = shard(Small())
    first, second = loss(model), loss(model)
    first.backward()
    sgd(model).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()
    model.zero_grad()
    loss(model).backward()
    return gradients(model)


def runs_backward_twice(shard):
    model = shard(Small())
    value = loss(model)
    value.backward(retain_graph=True)
    value.backward()
    return gradients(model)


def has_gradients_and_state_from_before(shard):
    model = Small()
    plain = torch.optim.Adam(model.parameters())
    loss(model).backward()
    plain.step()
    weights = {name: value * 2 for name, value in model.state_dict().items()}
    optimizer = torch.optim.Adam(shard(model).parameters())
    model.load_state_dict(weights)
    optimizer.load_state_dict(plain.state_dict())
    loss(model).backward()
    optimizer.step()
    return model.parameters()


def replaces_the_forward(shard):
    model = shard(Small())
    earlier = model.forward
    model.forward = lambda x: earlier(model.layers[0](x))
    loss(model).backward()
    return gradients(model)


HABITS = [
    skips_a_bad_micro_batch,
    changes_gradients_while_accumulating,
    ends_an_epoch_while_accumulating,
    freezes_while_accumulating,
    freezes_between_forward_and_backward,
    steps_in_backward,
    hooks_weights,
    returns_an_intermediate,
    hooks_a_weight_in_forward,
    names_the_inputs_of_backward,
    asks_for_gradients,
    writes_weights_between_forwards,
    steps_between_forward_and_backward,
    runs_backward_twice,
    has_gradients_and_state_from_before,
    replaces_the_forward,
]


def outcome(habit, shard):
    torch.manual_seed(0)
    return [whole(tensor) for tensor in habit(shard)]


def matches_one_process(habit):
    expected = outcome(habit, lambda model: model)
    for stance, stage in [("default", 1), ("default", 3), *(("force_eager", n) for n in (1, 2, 3))]:
        with torch.compiler.set_stance(stance):
            found = outcome(habit, functools.partial(hotpass.shard, stage=stage))
        where = f"At stage {stage}, {stance}: "
        torch.testing.assert_close(found, expected, msg=where.__add__)


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_what_it_does_in_one_process(pool, habit):
    pool.run(2, matches_one_process, habit)


class Writing(Small):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        self.write(self.head)
        return super().forward(x)


def refuses_what_would_be_lost():
    model = Small()
    optimizer = sgd(model)
    loss(hotpass.shard(model, stage=1)).backward()
    with pytest.raises(RuntimeError, match=r"Make the optimizer after hotpass\.shard"):
        optimizer.step()
    with pytest.raises(TypeError, match="without DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(nn.Sequential(model))
    model.layers[1].append(nn.Linear(7, 7))
    with pytest.raises(ValueError, match=r"layers\.1\.2\.weight was added after"):
        loss(model)
    with pytest.raises(ValueError, match=r"converted to torch\.float64"):
        loss(hotpass.shard(Small(), stage=1).double())

    model = Small()
    model.head.register_forward_hook(lambda *args, kept=model.scale: args[2] * kept)
    with pytest.raises(RuntimeError, match="uses scale as it was before"):
        loss(hotpass.shard(model, stage=1)).backward()

    def clamp(head):
        head.weight.data.clamp_(-0.1, 0.1)

    def assign(head):
        head.weight.data = head.weight.data * 2

    for stance, write in (("default", clamp), ("force_eager", clamp), ("force_eager", assign)):
        refusal = pytest.raises(RuntimeError, match=r"forward writes into head\.weight")
        with torch.compiler.set_stance(stance), refusal:
            loss(hotpass.shard(Writing(write), stage=2))

    x = torch.ones(4, 7, requires_grad=True)
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="stage 2"):
        torch.autograd.grad(hotpass.shard(Small(), stage=3)(x).sum(), x, create_graph=True)


def test_what_would_be_lost_is_an_error(pool):
    pool.run(2, refuses_what_would_be_lost)


def take_steps(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(28.0).view(4, 7).add(step).sin()).square().mean().backward()
        optimizer.step()
    return [whole(parameter) for parameter in model.parameters()]


def resumes_from_the_first_release(folder):
    """That release has saved it after two steps, at stage 3 on three ranks."""
    plain = Small()
    for number, parameter in enumerate(plain.parameters()):
        values = torch.arange(parameter.numel()).add(number).cos() / 4
        parameter.data.copy_(values.view_as(parameter))
    expected = take_steps(plain, torch.optim.Adam(plain.parameters(), lr=0.01), range(4))

    model = hotpass.shard(Small(), stage=1)
    optimizer = torch.optim.Adam(model.parameters())
    weights, moments = states.get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    torch.testing.assert_close(take_steps(model, optimizer, range(2, 4)), expected)


def test_a_checkpoint_of_the_first_release_resumes(pool, tmp_path):
    with tarfile.open(Path(__file__).parent / "ranks" / "checkpoint-0.1.0.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    pool.run(2, resumes_from_the_first_release, tmp_path)
