"""Forward, backward and the update in one compiled function."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from frontend import graphs
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, AdamW

import hotpass


def network(device="cpu"):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*layers).to(device)


def snapshot(model, optimizer):
    gradients = [p.grad for p in model.parameters()]
    return copy.deepcopy((model.state_dict(), gradients, optimizer.state_dict()["state"]))


def assert_steps_as_eager(make_step, device="cpu", *, build=network, between=None, **settings):
    """`make_step` takes a model and an optimizer. Each step has another batch size."""

    def train(compile):
        model = build(device)
        optimizer = AdamW(model.parameters(), lr=0.01)
        step, seen = compile(make_step(model, optimizer)), []
        for number in range(4):
            result = step(torch.randn(4 + 2 * number, 8, device=device))
            seen.append((result, snapshot(model, optimizer)))
            if between is not None:
                seen.append(between(number, model, optimizer))
        return seen

    want = train(lambda function: function)
    got = train(lambda function: hotpass.compile(function, **{"fullgraph": True, **settings}))
    torch.testing.assert_close(got, want)


def clipped(model, optimizer):
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return step


def clears_first(model, optimizer):
    def step(x):
        output = model(x)
        model.zero_grad()
        loss = output.square().mean()
        loss.backward()
        optimizer.step()
        return loss.item(), output.argmax(1)

    return step


def keeps_zeros(model, optimizer):
    parameters = list(model.parameters())

    def step(x):
        model(x).sum().backward()
        nn.utils.clip_grad_value_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


def scheduled(model, optimizer):
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return step


def averaged(model, optimizer):
    average = copy.deepcopy(model).requires_grad_(False)

    def step(x):
        model(x).sum().backward()
        with torch.no_grad():
            optimizer.step()
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
        optimizer.zero_grad()
        return average[0][0].weight * 1

    return step


def by_hand(model, optimizer):
    def step(x):
        model(x).mean().backward()
        total = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)
        with torch.no_grad():
            for p in model.parameters():
                p.grad.div_(total.sqrt())
                p -= 0.1 * p.grad
                p.grad = None
        return total

    return step


def replaced(model, optimizer):
    def step(x):
        model(x).mean().backward()
        for p in model.parameters():
            p.grad = p.grad.sign()
        optimizer.step()
        optimizer.zero_grad()

    return step


def accumulated(model, optimizer):
    def step(x):
        total = 0
        for part in (x, x.flip(1), x * 2):
            with torch.autocast(x.device.type, enabled=False):
                loss = model(part).square().mean() / 3
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


@pytest.mark.parametrize(
    "make_step", [clipped, scheduled, averaged, by_hand, replaced, accumulated]
)
def test_step_is_one_program(make_step, device, texts):
    assert_steps_as_eager(make_step, device)
    assert (graphs(), len(texts)) == (1, 1)


@pytest.mark.parametrize("clips", [False, True])
def test_gradients_are_applied_inside_backward_unless_they_are_clipped(clips, dumped):
    model = network()
    optimizer = SGD(model.parameters(), lr=0.1)

    @hotpass.compile(fullgraph=True)
    def step(x):
        model(x).sum().backward()
        if clips:
            clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(torch.randn(4, 8))
    program = dumped("splice")
    assert (program.index("assign(") < program.rindex("matmul(")) != clips
    assert "output(" not in program  # no gradient leaves the program


@pytest.mark.parametrize(
    "wrap",
    [nn.parallel.DistributedDataParallel, functools.partial(hotpass.shard, stage=3)],
    ids=["ddp", "shard"],
)
def test_autograd_runs_backward_in_a_process_group(wrap):
    def train(wrap, compile):
        model = wrap(network())
        step = compile(clipped(model, AdamW(model.parameters(), lr=0.01)))
        return [step(torch.randn(4, 8))[0] for _ in range(3)], step

    want, _ = train(lambda model: model, lambda function: function)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        got, step = train(wrap, hotpass.compile)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(got, want)
    assert "in a process group" in " ".join(str(hotpass.explain(step)).split())


def test_gradients_that_are_left_can_be_seen(device, texts):
    assert_steps_as_eager(clears_first, device)
    assert (graphs(), len(texts)) == (1, 1)


def test_gradients_that_are_found_are_added_to(device):
    assert_steps_as_eager(keeps_zeros, device)
    assert graphs() == 1


def test_buffers_are_updated_by_each_micro_batch(device):
    def build(device):
        return nn.Sequential(
            network(device), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()
        ).to(device)

    assert_steps_as_eager(accumulated, device, build=build)


class Masked(nn.Module):
    """Returns an object, and branches on a size."""

    def __init__(self, device):
        super().__init__()
        self.layers = network(device)

    def forward(self, x, mask):
        hidden = self.layers(x * mask.unsqueeze(1))
        loss = hidden.square().sum() / x.shape[0]
        return {"loss": loss * 2 if x.shape[0] > 6 else loss, "hidden": hidden}


def test_model_is_traced_once_for_micro_batches_of_any_sizes(device, traced):
    def train(compile):
        model, seen = Masked(device), []
        optimizer = SGD(model.parameters(), lr=0.01)

        @compile
        def step(batches):
            total = 0.0
            for x, mask in batches:
                loss = model(x, mask=mask)["loss"]
                loss.backward()
                total += loss.item()
            optimizer.step()
            optimizer.zero_grad()
            return total

        for sizes in ((3, 4, 5), (6, 2, 3), (3, 4, 9)):
            x = [torch.randn(n, 8, device=device) for n in sizes]
            seen.append((step([(part, part[:, 0] > 0) for part in x]), graphs(), len(traced)))
        return [total for total, *_ in seen], snapshot(model, optimizer), seen

    *want, _ = train(lambda function: function)
    *got, seen = train(hotpass.compile(fullgraph=True))
    torch.testing.assert_close(got, want, rtol=1.3e-6, atol=1e-5)
    assert [counts for _, *counts in seen[:2]] == [[1, 3], [1, 3]]


def test_rate_may_be_set_in_the_step(device):
    def train(compile):
        model = network(device)
        optimizer = AdamW(model.parameters())

        @compile
        def step(x, rate):
            for group in optimizer.param_groups:
                group["lr"] = rate
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for number in range(5):
            step(torch.randn(4, 8, device=device), 0.01 * (number + 1))
        return snapshot(model, optimizer), optimizer.param_groups[0]["lr"]

    torch.testing.assert_close(train(hotpass.compile(fullgraph=True)), train(lambda f: f))
    assert graphs() <= 2


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler_skips_and_grows(fused, device, texts):
    def train(compile):
        model = network(device)
        optimizer = AdamW(model.parameters(), lr=0.01, fused=fused)
        scaler, seen = torch.amp.GradScaler(device, growth_interval=2), []

        @compile
        def step(x, factor):
            scaler.scale(model(x).square().mean() * factor).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        for factor in (1, 1e38, 1, 1, 1, float("nan"), 1):
            step(torch.randn(4, 8, device=device), torch.tensor(float(factor), device=device))
            seen.append((snapshot(model, optimizer), scaler.state_dict()))
        return seen

    torch.testing.assert_close(train(hotpass.compile(fullgraph=True)), train(lambda f: f))
    assert graphs() == 1 and len(texts) <= 2


def test_reads_on_both_sides_of_an_update_differ():
    def train(compile):
        model = network()
        optimizer, scaler = (
            SGD(model.parameters(), lr=0.5),
            torch.amp.GradScaler("cpu", growth_interval=1),
        )
        weight = model[0][0].bias.detach()

        @compile
        def step(x):
            loss = scaler.scale(model(x).mean())
            before = scaler.get_scale()
            loss.backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return before, scaler.get_scale()

        @compile
        def branch(x, old):
            model(x).mean().backward()
            optimizer.step()
            for _ in range(1):
                if (weight != old).any():
                    return 1
            return 0

        return [step(torch.ones(4, 8)) for _ in range(2)], branch(torch.ones(4, 8), weight.clone())

    assert train(hotpass.compile) == train(lambda function: function)


def test_branch_on_whether_there_is_a_gradient():
    weights = [nn.Parameter(torch.ones(2)) for _ in range(2)]

    @hotpass.compile(fullgraph=True)
    def count():
        clip_grad_norm_(weights, 1.0)
        return sum(weight.grad is not None for weight in weights)

    weights[0].grad = torch.ones(2)
    assert count() == 1
    weights[1].grad = torch.ones(2)
    assert count() == 2


def test_sparse_gradient_is_left_to_autograd():
    def make_step(model, optimizer):
        table = nn.Embedding(2, 8, sparse=True)

        def step(x):
            model(table((x[:, 0] > 0).long())).mean().backward()
            optimizer.step()
            return table.weight.grad.to_dense()

        return step

    assert_steps_as_eager(make_step, fullgraph=False)


def test_torchs_averaged_model_joins_the_step():
    def make_step(model, optimizer):
        decay = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=decay)

        def step(x):
            model(x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)
            return average.module[0][0].weight.detach().clone()

        return step

    assert_steps_as_eager(make_step)


def test_returned_loss_cannot_be_differentiated_again():
    model = network()

    @hotpass.compile(fullgraph=True)
    def step(x):
        loss = model(x).sum()
        loss.backward()
        return loss

    loss = step(torch.randn(4, 8))
    assert loss.requires_grad
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("when", [0, 1])
@pytest.mark.parametrize("kind", ["tensor", "accumulated", "node"])
def test_hooks_are_called(kind, when):
    calls, nodes = [], []

    def add_hook(number, model, optimizer):
        weight = model[1][0].weight
        if number == 0:
            calls.clear()
        if number == when and kind == "tensor":
            weight.register_hook(lambda gradient: gradient * 3)
        elif number == when and kind == "accumulated":
            weight.register_post_accumulate_grad_hook(lambda w: calls.append(w.grad.sum()))
        elif number == when:
            nodes.append(torch.autograd.graph.get_gradient_edge(weight).node)
            nodes[-1].register_hook(lambda *_: calls.append(weight.grad.sum()))
        return list(calls)

    assert_steps_as_eager(clipped, between=add_hook, fullgraph=False)


def test_history_that_crosses_an_update_is_left_to_autograd():
    def make_step(model, optimizer):
        def step(x):
            model[1](x).mean().backward()
            hidden = model[0](x)
            optimizer.step()
            optimizer.zero_grad()
            model[2](hidden).mean().backward()

        return step

    assert_steps_as_eager(make_step, fullgraph=False)


def test_changes_between_steps_are_followed():
    def change(number, model, optimizer):
        if number == 0:
            optimizer.param_groups[0].update(weight_decay=0.0, betas=(0.5, 0.6))
        elif number == 1:
            optimizer.state[model[0][0].bias]["step"].zero_()
            model[0][0].weight.grad = torch.ones(8, 8)
        elif number == 2:
            optimizer.state.clear()

    assert_steps_as_eager(clipped, between=change)
    assert graphs() == 1


def test_step_does_not_keep_its_objects_alive():
    model = network()
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)

    @hotpass.compile
    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()
        model.zero_grad()

    step(model, optimizer, torch.randn(4, 8))
    weight = model[0][0].weight
    alive = [
        weakref.ref(x) for x in (optimizer, weight, optimizer.state[weight]["momentum_buffer"])
    ]
    del model, optimizer, weight
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3
