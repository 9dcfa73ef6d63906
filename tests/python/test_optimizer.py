"""A compiled function that clips the gradients and steps the optimizer."""

import copy

import pytest
import torch
from frontend import graphs
from torch import nn
from torch.optim import SGD, Adam, AdamW

import hotpass
from hotpass._lowering import aot
from hotpass._lowering.core import shape_env


def train(model, make_optimizer, compile, steps=4):
    """The gradients' norms, the clipped gradients, the weights and the optimizer's state."""
    optimizer = make_optimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
    hooked = torch.zeros(())
    optimizer.register_step_post_hook(lambda *_: hooked.add_(1))

    @compile
    def update():
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return norm

    generator, norms = torch.Generator().manual_seed(1), []
    for _ in range(steps):
        for parameter in list(model.parameters())[:-1]:  # the last one never gets a gradient
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)
        norms.append(update())
        schedule.step()
    assert hooked == steps
    state = optimizer.state_dict()["state"]
    return norms, [p.grad for p in model.parameters()], list(model.parameters()), state


def assert_trains_as_eager(make_optimizer, device="cpu", layers=2):
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(layers))).to(device)
    want = train(copy.deepcopy(model), make_optimizer, lambda function: function)
    got = train(model, make_optimizer, hotpass.compile)
    torch.testing.assert_close(got, want, check_device=False)


def two_groups(model):
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0.0, "lr": 0.3}]
    return AdamW(groups, lr=0.1, betas=(0.8, 0.95), weight_decay=0.2, fused=True)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda model: AdamW(model.parameters(), lr=0.1),
        lambda model: Adam(model.parameters(), 0.1, weight_decay=0.3, maximize=True, foreach=True),
        lambda model: AdamW(model.parameters(), lr=torch.tensor(0.1), foreach=False),
        two_groups,
    ],
    ids=["default", "coupled", "tensor rate", "groups"],
)
def test_adam_is_one_graph_for_every_learning_rate(make_optimizer, device):
    assert_trains_as_eager(make_optimizer, device)
    assert graphs() == 1


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda model: AdamW(model.parameters(), lr=0.1, amsgrad=True),
        lambda model: SGD(model.parameters(), lr=torch.tensor(0.1), momentum=0.9),
    ],
    ids=["amsgrad", "sgd"],
)
def test_other_optimizers_are_traced_as_they_stand(make_optimizer):
    assert_trains_as_eager(make_optimizer, layers=1)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1  # named like what a scheduler wraps
            for p in group["params"]:
                if not self.state[p]:
                    self.state[p]["mean"] = torch.zeros_like(p)
                mean = self.state[p]["mean"]
                p.add_(p.grad.lerp(mean, group["momentum"]).tanh(), alpha=-group["lr"])
                mean.lerp_(p.grad, 0.01)


@pytest.mark.parametrize("kind", [AdamW, SGD, torch.optim.Adafactor, torch.optim.RMSprop, Lion])
def test_update_with_zero_grad_and_a_cycling_schedule_has_no_break(kind, device, texts):
    def train(compile):
        torch.manual_seed(0)
        model = nn.Linear(6, 4, device=device, dtype=torch.float64)
        optimizer = kind(model.parameters(), lr=0.1)
        cycles = kind is not torch.optim.Adafactor
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20, cycle_momentum=cycles)

        def update():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        update = compile(update, fullgraph=True)
        for _ in range(12):
            model(torch.randn(3, 6, device=device, dtype=torch.float64)).sin().sum().backward()
            update()
            schedule.step()
            assert all(p.grad is None for p in model.parameters())
        return list(model.parameters()), optimizer.state_dict()["state"]

    want = train(lambda function, fullgraph: function)
    torch.testing.assert_close(train(hotpass.compile), want, check_device=False)
    assert (graphs(), len(texts)) == (1, 2 if kind is SGD else 1)  # its first step is another


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameter_that_is_listed_twice_takes_two_steps():
    assert_trains_as_eager(lambda model: AdamW([model[0].weight] * 2, lr=0.1), layers=1)


def test_gradient_scaler_that_comes_later_still_unscales():
    def means(compile):
        weight = nn.Parameter(torch.ones(4))
        optimizer, scaler = AdamW([weight], fused=True), torch.amp.GradScaler("cpu")
        step = compile(lambda: optimizer.step())
        weight.sum().backward()
        step()
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        optimizer.grad_scale, optimizer.found_inf = scaler._scale, torch.zeros(())
        step()
        return optimizer.state[weight]["exp_avg"]

    torch.testing.assert_close(means(hotpass.compile), means(lambda function: function))


def test_each_of_many_parameters_is_updated_in_one_pass(dumped):
    assert_trains_as_eager(two_groups, layers=24)
    assert dumped("forward-plan").count("kernel [1, 576]") == 2 * 24  # and one for its norm


def test_launches_do_not_grow_with_the_parameters(emulated_cuda, dumped):
    assert_trains_as_eager(two_groups, layers=8)
    assert dumped("forward-plan").count("\nkernel ") < 16


@pytest.mark.parametrize("kind", [AdamW, SGD])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("sharing", [(True, True, False, True), (False, False, True, False)])
def test_parameters_may_start_and_stop_sharing_a_gradient(kind, clips, sharing):
    def weights_after(compile):
        torch.manual_seed(0)
        first, second = weights = [nn.Parameter(torch.randn(8)) for _ in range(2)]
        optimizer = kind(weights, lr=0.1)

        @compile
        def update():
            if clips:
                nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        for shares in sharing:
            first.grad = torch.randn(8)
            second.grad = first.grad if shares else torch.randn(8)
            update()
        return weights

    torch.testing.assert_close(weights_after(hotpass.compile), weights_after(lambda f: f))


def test_gradients_cut_from_one_buffer_have_fixed_sizes_and_may_move(monkeypatch):
    """As under DDP with `gradient_as_bucket_view`, which lays its buckets out anew once."""

    def weights_after(compile):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(2, 4)) for _ in range(3)]
        optimizer = AdamW(weights, lr=0.1)

        @compile
        def update():
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        for length, starts in ((24, (0, 8, 16)), (40, (32, 3, 11)), (24, (16, 8, 0))):
            buffer = torch.randn(length)
            for weight, start in zip(weights, starts, strict=True):
                weight.grad = buffer[start : start + 8].view(2, 4)
            update()
        return weights

    def lower(*args, original=aot.lower):
        symbols.extend(symbol for symbol in shape_env().var_to_range if symbol.is_integer)
        return original(*args)

    symbols = []
    monkeypatch.setattr(aot, "lower", lower)
    torch.testing.assert_close(weights_after(hotpass.compile), weights_after(lambda f: f))
    assert (graphs(), symbols) == (1, [])


RATES = {"table": [(0.5, 0.25)]}


class Tabled(torch.optim.Optimizer):
    def __init__(self, parameters, counts):
        super().__init__(parameters, {"counts": counts})

    @torch.no_grad()
    def step(self, closure=None):
        if self.defaults["counts"]:
            RATES["steps"] = RATES.get("steps", 0) + 1
        for p in self.param_groups[0]["params"]:
            for first, second in RATES["table"]:
                p.mul_(first).sub_(p.grad, alpha=second)


@pytest.mark.parametrize("counts", [False, True])
def test_optimizer_follows_a_global_table(counts, monkeypatch):
    def run(compile):
        monkeypatch.setitem(globals(), "RATES", {"table": [(0.5, 0.25)]})
        weight = nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        step = compile(Tabled([weight], counts).step)
        for _ in range(2):
            step()
            RATES["table"].append((2.0, 1.0))
        return weight, RATES

    torch.testing.assert_close(run(hotpass.compile), run(lambda function: function))
    assert counts or graphs() == 1


def test_clipping_follows_changes_to_its_list():
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(3)]
    clipped = weights[:1]
    clip = hotpass.compile(lambda: nn.utils.clip_grad_value_(clipped, 1.0))
    for chosen in ([0], [1], [1, 2], [1]):
        clipped[:] = [weights[k] for k in chosen]
        for weight in weights:
            weight.grad = torch.full((1,), 2.0)
        clip()
        assert [k for k, weight in enumerate(weights) if weight.grad == 1] == chosen
