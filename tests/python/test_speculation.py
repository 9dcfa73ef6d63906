"""A call starts on its graph before the guards have passed, and a wrong start changes nothing."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from emulation import emulated_cuda  # noqa: F401
from test_grouped import inputs_for, routed, swiglu
from torch import nn

import hotpass

WARM_UP = 4


@pytest.fixture(autouse=True)
def cuda_kernels(device, request):
    if device == "cpu":
        request.getfixturevalue("emulated_cuda")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(16))
        self.register_buffer("calls", torch.zeros(()))
        self.first_id, self.rate = 0, 0.0

    def forward(self, ids):
        self.calls += 1
        x = F.dropout(self.table(ids - self.first_id), self.rate)
        for layer in self.layers:
            x = layer(x)
        return x


def pair(device):
    eager = Model().to(device).requires_grad_(False)
    return eager, hotpass.compile(copy.deepcopy(eager))


def speculated(compiled):
    history = getattr(compiled, "forward", compiled)._hotpass_history
    return sum(graph.executable.prepare().speculated for graph in history.graphs)


def follow(eager, model, device, calls=WARM_UP, first_id=0):
    for _ in range(calls):
        ids = torch.randint(8, (6,), device=device) + first_id
        torch.testing.assert_close(model(ids), eager(ids))
    assert model.calls == eager.calls


def test_results_follow_each_change_between_calls(device):
    eager, model = pair(device)
    follow(eager, model, device)
    assert speculated(model) == WARM_UP - 2

    for each in (eager, model):
        each.layers[0].weight.data.mul_(2)
    follow(eager, model, device, calls=1)
    assert speculated(model) == WARM_UP - 1

    old = model.layers[1].weight
    for each in (eager, model):
        each.layers[1].weight = nn.Parameter(torch.eye(16, device=device), requires_grad=False)
    follow(eager, model, device, calls=1)
    assert speculated(model) == WARM_UP - 1
    old = weakref.ref(old)
    gc.collect()
    assert old() is None

    follow(eager, model, device, calls=12)
    assert speculated(model) > WARM_UP


def test_ids_that_only_the_predicted_graph_would_refuse_stop_nothing(device):
    eager, model = pair(device)
    follow(eager, model, device)
    eager.first_id = model.first_id = 1 << 40
    follow(eager, model, device, calls=1, first_id=1 << 40)


def test_a_bad_id_still_fails(device):
    if device != "cpu":
        pytest.skip("the failure would poison the process")
    eager, model = pair(device)
    follow(eager, model, device)
    with pytest.raises(IndexError):
        model(torch.full((6,), 8))
    assert speculated(model) == WARM_UP - 1


def test_tensors_are_found_in_objects_and_closures(device):
    eager = Model().to(device).requires_grad_(False)
    twin = copy.deepcopy(eager)
    compiled = hotpass.compile(lambda batch: twin(batch.ids + batch.shift()))

    def batch_of(number):
        ids, shift = (torch.randint(4, (6,), device=device) for _ in range(2))
        batch = SimpleNamespace(ids=ids, shift=lambda: shift, number=number)
        batch.itself = batch
        return batch

    for batch in map(batch_of, range(WARM_UP)):
        torch.testing.assert_close(compiled(batch), eager(batch.ids + batch.shift()))
    assert speculated(compiled) == WARM_UP - 2


def test_the_prefix_goes_on_through_experts(device):
    @hotpass.compile
    def compiled(x, gates, ids, first, second, *biases):
        return routed(swiglu)(x, gates, ids, first, second) + sum(biases)

    inputs = [x.detach() for x in inputs_for(device, 2, sizes=(9, 2, 3, 16, 16))]
    inputs += torch.zeros(32, 16, device=device, dtype=torch.bfloat16).unbind()
    with torch.no_grad():
        first = compiled(*inputs)
        for _ in range(WARM_UP):
            assert torch.equal(compiled(*inputs), first)
    (graph,) = compiled._hotpass_history.graphs
    assert len(graph.executable.prepare().speculative_inputs) >= len(inputs)
    assert speculated(compiled) > 0


def test_eager_code_before_the_graph_rules_it_out(device):
    eager, model = pair(device)
    inner = hotpass.compile(lambda ids: Model.forward(model, ids))

    @torch.compiler.disable
    def edit(ids):
        ids.data.copy_(7 - ids)

    @hotpass.compile
    def outer(ids):
        edit(ids)
        return Model.forward(model, ids)

    for _ in range(WARM_UP):
        ids = torch.randint(8, (6,), device=device)
        expected = eager(7 - ids)
        torch.testing.assert_close(outer(ids), expected)
        torch.testing.assert_close(inner(ids), expected)
    assert speculated(outer) == 0 < speculated(inner)


def test_training_has_the_same_bits_and_random_numbers(device, deterministic, monkeypatch):
    def train():
        torch.manual_seed(0)
        model = hotpass.compile(Model().to(device))
        model.rate, seen = 0.5, []
        for step in range(WARM_UP + 1):
            if step == WARM_UP:  # The prediction is wrong.
                model.table.weight = nn.Parameter(torch.ones(8, 16, device=device))
            out = model(torch.arange(6, device=device))
            seen += [out, *torch.autograd.grad(out, model.layers[0].weight, out)]
            seen.append(torch.rand(2, device=device))
        return seen, speculated(model)

    ahead, count = train()
    torch._dynamo.reset()
    monkeypatch.setenv("HOTPASS_SKIP", "speculate")
    plain, none = train()
    assert (count, none) == (WARM_UP - 2, 0)
    torch.testing.assert_close(ahead, plain, rtol=0, atol=0)
