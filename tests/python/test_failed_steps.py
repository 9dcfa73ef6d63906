"""A graph that raises leaves what eager leaves."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hotpass

ENTRY_POINTS = [hotpass.compile, functools.partial(torch.compile, backend="hotpass")]
GOOD, BAD = torch.tensor([0, 1, 2]), torch.tensor([0, 9, 2])


def same_as_eager(scenario, compile):
    def run(compile):
        torch.manual_seed(0)
        function, state = scenario()
        function, seen = compile(function), []
        for ids in (GOOD, GOOD, BAD, GOOD):
            if ids is BAD:
                with pytest.raises(IndexError):
                    function(ids)
            else:
                function(ids)
            seen.append([x.detach().clone() if torch.is_tensor(x) else x for x in state()])
        return seen

    torch.testing.assert_close(run(compile), run(lambda function: function))


def counters():
    before, both, after, table = torch.zeros(3), torch.ones(3), torch.zeros(3), torch.randn(4, 3)

    def function(ids):
        before.add_(1)
        both.mul_(2)
        rows = F.embedding(ids, table)
        both.add_(1)
        after.add_(1)
        return rows

    return function, lambda: (before, both, after)


def python_objects():
    table, log, calls = torch.randn(4, 3), [], 0

    def function(ids, *more, scale=2, **named):
        nonlocal calls
        calls += 1
        log.append(1)
        rows = F.embedding(ids, table) * scale
        log.append(2)
        return rows

    return function, lambda: (calls, sum(log))


def after_a_break():
    table, total = torch.randn(4, 3), torch.zeros(3)

    def function(ids):
        with torch.no_grad():
            total.add_(1)
            torch._dynamo.graph_break()
            total.add_(10)
            total.add_(F.embedding(ids, table).sum(0))

    return function, lambda: (total,)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 3), nn.BatchNorm1d(3)

    def forward(self, x, ids):
        return self.norm(x + self.table(ids))


def whole_step():
    model = nn.ModuleList(Layer() for _ in range(6))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def function(ids):
        optimizer.zero_grad()
        x = torch.eye(3)
        for k, layer in enumerate(model):
            x = layer(x, ids if k == 3 else GOOD)
        (x * torch.eye(3)).sum().backward()
        optimizer.step()
        scheduler.step()

    return function, lambda: (*model.state_dict().values(), scheduler.last_epoch)


def second_micro_batch():
    table = nn.Embedding(4, 3)
    optimizer = torch.optim.AdamW(table.parameters(), 0.1)

    def function(ids):
        optimizer.zero_grad()
        for batch in (GOOD, ids):
            table(batch).square().sum().backward()
        optimizer.step()

    return function, lambda: (table.weight, table.weight.grad)


@pytest.mark.parametrize("compile", ENTRY_POINTS, ids=["compile", "backend"])
@pytest.mark.parametrize("scenario", [counters, python_objects, after_a_break])
def test_only_what_comes_before_the_failure_is_changed(scenario, compile):
    same_as_eager(scenario, compile)


@pytest.mark.parametrize("scenario", [whole_step, second_micro_batch])
def test_failed_step_updates_nothing(scenario):
    same_as_eager(scenario, hotpass.compile)


def test_operator_that_waits_for_its_result_fails_in_its_place(device):
    @hotpass.compile
    def function(matrix, before, after):
        before.add_(1)
        factor = torch.linalg.cholesky(matrix)
        after.add_(1)
        return factor

    before, after = torch.zeros(2, 3, device=device)[0], torch.zeros(3, device=device)
    function(torch.eye(3, device=device), before, after)
    with pytest.raises(torch.linalg.LinAlgError):
        function(-torch.eye(3, device=device), before, after)
    assert (before.tolist(), after.tolist()) == ([2, 2, 2], [1, 1, 1])


def test_write_that_is_too_large_to_take_back_is_an_error():
    @hotpass.compile
    def function(cache, ids, table):
        cache.index_add_(0, ids, torch.ones(3, cache.size(1)))
        return F.embedding(ids + cache[0, 0].long(), table)

    cache, table = torch.zeros(16, 1 << 15), torch.randn(4, 3)
    function(cache, GOOD, table)
    with pytest.raises(hotpass.PartialStepError, match="index out of range"):
        function(cache, BAD, table)


def test_scheduler_that_raises_does_not_repeat_the_update():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: [1.0][epoch])

    @hotpass.compile
    def step():
        weight.sum().backward()
        optimizer.step()
        scheduler.step()

    with pytest.raises(IndexError):
        step()
    assert weight.tolist() == [-1, -1, -1]
