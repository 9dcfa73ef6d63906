"""Any optimizer's update is recorded from its own code, and follows eager's."""

import copy
import io
import math
from math import sqrt

import pytest
import torch
from frontend import graphs
from torch import nn, optim

import hotpass

TRUST = 1.0


def trust_ratio(weight, update):
    ratio = weight.norm() / update.norm()
    return torch.where(ratio > 0, ratio.clamp(max=10 * TRUST), 1.0)


class Lamb(optim.Optimizer):
    """Has a norm over all gradients, counts in Python, and replaces a tensor of its state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99)})
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        parameters = [p for group in self.param_groups for p in group["params"]]
        total = sum(p.grad.square().sum() for p in parameters).sqrt().item()
        for group in self.param_groups:
            first, second = group["betas"]
            for depth, p in enumerate(group["params"]):
                state, gradient = self.state[p], p.grad.data / max(total, 1.0)
                if "mean" not in state:
                    state.update(step=0, mean=torch.zeros_like(p), square=torch.ones_like(p))
                state["step"] += 1
                state["mean"] = first * state["mean"] + (1 - first) * gradient
                state["square"].view(-1).lerp_(gradient.flatten() ** 2, 1 - second)
                unbias = math.sqrt(1 - second ** state["step"]) / sqrt(1 + 1 / self.steps)
                update = state["mean"] / (state["square"].sqrt() + 1e-3) * unbias
                rate = group["lr"] * 0.9**depth * getattr(p, "factor", 1.0)
                p.data.add_(update * trust_ratio(p.data, update), alpha=-rate)


def network(device, bias=True):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(8, 8, bias=bias), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*layers).to(device)


def batches(device, count):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(16 + n % 3, 8, generator=generator).to(device) for n in range(count)]


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.Adafactor, optim.Muon, Lamb])
def test_200_steps_through_a_checkpoint(kind, device, texts):
    def start(compile):
        model = network(device, bias=kind is not optim.Muon)
        optimizer = kind(
            model.parameters(), lr=2e-3, **({"momentum": 0.9} if kind is optim.SGD else {})
        )
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)

        @compile
        def step(x):
            (model(x) - x.roll(1, 1)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

        return step, (model, optimizer, schedule)

    def train(compile):
        step, parts = start(compile)
        for number, x in enumerate(batches(device, 200)):
            if number == 100:
                torch.save([part.state_dict() for part in parts], file := io.BytesIO())
                step, parts = start(compile)
                for part, saved in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                    part.load_state_dict(saved)
            step(x)
        saved = parts[1].state_dict()
        return (parts[0].state_dict(), saved["state"]), saved["param_groups"]

    (got, groups), (want, eager_groups) = train(hotpass.compile(fullgraph=True)), train(lambda f: f)
    # Muon orthogonalizes in bfloat16, where a difference in the last bit of a gradient can show.
    torch.testing.assert_close(
        got, want, **({"atol": 2e-3, "rtol": 0} if kind is optim.Muon else {})
    )
    assert groups == eager_groups
    assert graphs() == 2 and len(texts) <= 3


def assert_updates_as_eager(make_optimizer, device="cpu", *, between=None, steps=7, **settings):
    def train(compile):
        torch.manual_seed(0)
        shapes = ((4, 6), (4, 6), (6, 4), (4, 6))
        weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
        optimizer, seen = make_optimizer(weights), []
        step = compile(optimizer.step)
        for number in range(steps):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.param_groups[0]["lr"] *= 0.9
            if between is not None:
                between(number, weights)
            step()
            seen.append(copy.deepcopy((weights, optimizer.state_dict()["state"])))
        return seen

    torch.testing.assert_close(train(hotpass.compile), train(lambda f: f), **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "programs"),
    [
        (optim.Adam, {"amsgrad": True, "foreach": True}, 1),
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "fused": True}, 2),
        (optim.RAdam, {}, 2),  # its rectification begins at the sixth step
        (optim.NAdam, {}, 1),
        (optim.Adagrad, {"lr_decay": 0.1}, 1),
        (optim.Adafactor, {"foreach": True}, 1),
        (optim.ASGD, {}, 2),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_torchs_optimizers_are_recorded(kind, settings, programs, device, texts):
    assert_updates_as_eager(lambda weights: kind(weights, **settings), device)
    assert graphs() == 1 and 1 <= len(texts) <= programs


def test_muon_multiplies_equal_matrices_in_batches(device, texts):
    assert_updates_as_eager(optim.Muon, device, steps=2, atol=1e-4, rtol=0)
    (text,) = texts
    assert (text.count("aten.bmm"), text.count("aten.baddbmm")) == (5, 10)
    assert (text.count("aten.mm"), text.count("aten.stack")) == (5, 1)


def test_globals_and_attributes_of_parameters_are_followed(monkeypatch):
    def change(number, weights):
        monkeypatch.setitem(globals(), "TRUST", 1.0 if number < 2 else 0.01)
        if number >= 3:
            weights[1].factor = 0.1 * number

    assert_updates_as_eager(lambda weights: Lamb(weights, 0.1), between=change, steps=5)
    assert graphs() == 1


def test_attributes_change_in_an_optimizer_that_dynamo_traces():
    def make(weights):
        optimizer = Lamb(weights, 0.1)
        optimizer.register_step_pre_hook(torch.compiler.disable(lambda *_: None))
        return optimizer

    assert_updates_as_eager(make, steps=4)


def test_parameters_may_miss_steps():
    def drop(number, weights):
        weights[number % 2].grad = None

    assert_updates_as_eager(optim.AdamW, between=drop, steps=5)
    assert graphs() == 1


def test_optimizer_with_a_side_effect_keeps_it():
    calls = []

    class Noting(optim.SGD):
        def step(self):
            calls.append(len(calls))
            with torch.no_grad():
                for p in self.param_groups[0]["params"]:
                    p -= 0.1 * p.grad

    assert_updates_as_eager(Noting, steps=2)
    assert calls == [0, 1, 2, 3]


def test_torchs_optimizers_run_once_for_each_kind_of_parameter(monkeypatch):
    from hotpass._step.tensors import Recorder

    def call_operator(*args, original=Recorder.call_operator):
        calls.append(args)
        return original(*args)

    def operators(count):
        calls.clear()
        weights = [nn.Parameter(torch.ones(3 + n % 2)) for n in range(count)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer = optim.AdamW(weights)
        hotpass.compile(optimizer.step)()
        assert list(map(id, optimizer.state)) == list(map(id, weights))
        return len(calls)

    calls = []
    monkeypatch.setattr(Recorder, "call_operator", call_operator)
    assert operators(2) == operators(20) > 0


@pytest.mark.parametrize(
    ("formula", "error"),
    [
        (lambda n: 1 / n, "division by zero"),
        (lambda n: 1 + 3 % n, "by zero|modulo"),
        (lambda n: math.sqrt(n - 1), "domain|nonnegative"),
        (lambda n: n**-0.5, "domain|negative power"),
    ],
)
def test_arithmetic_on_an_item_raises_as_python_does(formula, error):
    class Normalized(optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data.sub_(p.grad * formula(p.grad.norm().item()))

    weight = nn.Parameter(torch.zeros(4))
    step = hotpass.compile(Normalized([weight], {}).step, fullgraph=True)
    weight.grad = torch.ones(4)
    step()
    torch.testing.assert_close(weight.data, torch.full((4,), -formula(2.0)))
    weight.grad = torch.zeros(4)
    with pytest.raises((ArithmeticError, ValueError, RuntimeError), match=error):
        step()
    assert weight.isfinite().all()
