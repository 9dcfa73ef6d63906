"""Backward adds into `.grad` by itself, unless something could tell the difference."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import hotpass

VOCABULARY, WIDTH = 33000, 32


class LanguageModel(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, ids):
        x = self.embedding(ids)
        logits = self.head(self.norm(x + self.mix(x).tanh()))
        return F.cross_entropy(logits.float(), ids.roll(1))


@pytest.mark.parametrize(
    ("tied", "dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.bfloat16)]
)
def test_gradients_are_added_where_they_are_made(tied, dtype, device, dumped):
    model = LanguageModel(tied).to(device, dtype)
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    compiled = hotpass.compile(model)
    for length in (12, 12, 7):
        ids = torch.randint(9, (length,), device=device) * 1000  # some are there twice
        for each in (compiled, eager, exact):
            each(ids).backward()
    for ours, theirs, truth in zip(*(m.parameters() for m in (model, eager, exact)), strict=True):
        allowed = 2 * (theirs.grad - truth.grad).norm() + torch.finfo(dtype).eps * truth.grad.norm()
        assert (ours.grad - truth.grad).norm() <= allowed
        assert ours.grad._version >= 2
    plan = dumped("accumulating-backward-plan")
    assert len(re.findall(r"(#\d+): [^\n]* = matmul\(#\d+, #\d+, \1\)", plan)) == 2
    assert plan.endswith("finish()\n")
    assert f"kernel [{VOCABULARY}, {WIDTH}]" not in plan
    assert f"kernel [1, {VOCABULARY * WIDTH}]" not in plan
    assert "matmul" in str(hotpass.explain(compiled))


def observe(compile, device, scenario):
    """What `scenario` logs, and the gradients after it, in a model that has accumulated before."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
    forward, x, log = compile(model), torch.randn(4, 8, device=device), []

    def loss():
        return forward(x).square().sum()

    for _ in range(2):
        loss().backward()
    scenario(loss, model[0].weight, model[2].weight, log)
    return log, [p.grad for p in model.parameters()]


def tensor_hook(loss, first, second, log):
    first.register_hook(lambda g: log.append((g.clone(), first.grad.clone())) or 2 * g)
    loss().backward()


def post_accumulate_hook(loss, first, second, log):
    first.register_post_accumulate_grad_hook(lambda p: log.append(p.grad.clone()))
    loss().backward()


def hooks_on_the_accumulator(loss, first, second, log):
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in (first, second)]
    nodes[0].register_prehook(lambda given: log.append(given[0].clone()))
    loss().backward()
    nodes[1].register_hook(lambda _, given: log.append(given[0].clone()))
    loss().backward()
    log.sort(key=torch.sum)


def autograd_grad(loss, first, second, log):
    log.extend(torch.autograd.grad(loss(), [first, second]))


def backward_into_some_inputs(loss, first, second, log):
    loss().backward(inputs=[second])


def create_graph(loss, first, second, log):
    old = first.grad
    loss().backward(create_graph=True)
    log.extend([old, first.grad.requires_grad])
    loss().backward()


def some_are_cleared_or_frozen(loss, first, second, log):
    first.grad = None
    loss().backward()
    value = loss()
    second.requires_grad = False
    value.backward()


def also_used_outside_and_twice(loss, first, second, log):
    value = loss() + first.sin().sum() + loss()
    value.backward(retain_graph=True)
    value.backward()


def shared_or_transposed_gradients(loss, first, second, log):
    second.grad = first.grad
    loss().backward()
    second.grad = first.grad.clone().T
    loss().backward()


def saved_gradient_is_noticed(loss, first, second, log):
    uses_old = (second * first.grad).sum()
    loss().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        uses_old.backward()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "scenario",
    [
        tensor_hook,
        post_accumulate_hook,
        hooks_on_the_accumulator,
        autograd_grad,
        backward_into_some_inputs,
        create_graph,
        some_are_cleared_or_frozen,
        also_used_outside_and_twice,
        shared_or_transposed_gradients,
        saved_gradient_is_noticed,
    ],
)
def test_nothing_can_tell(scenario, device):
    got, want = (observe(f, device, scenario) for f in (hotpass.compile, lambda model: model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_gradient_that_backward_reads_is_left_to_autograd(device):
    def f(weight, old):
        return ((weight @ weight) @ old).sum()

    results = []
    for function in (hotpass.compile(f), f):
        weight = nn.Parameter(torch.arange(16.0, device=device).view(4, 4))
        weight.grad = torch.ones_like(weight).tril()
        function(weight, weight.grad).backward()
        results.append(weight.grad)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}])
def test_ddp_reduces_what_has_accumulated(options, tmp_path, dumped):
    def run(compile):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), []
        ddp = nn.parallel.DistributedDataParallel(compile(model), **options)

        def halve(_, bucket):
            seen.append(bucket.buffer().sum())
            done = torch.futures.Future()
            done.set_result(bucket.buffer().div_(2))
            return done

        ddp.register_comm_hook(None, halve)
        for _ in range(2):
            with ddp.no_sync():
                ddp(torch.randn(4, 8)).square().sum().backward()
            ddp(torch.randn(4, 8)).square().sum().backward()
        return seen, [p.grad for p in model.parameters()]

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.testing.assert_close(run(hotpass.compile), run(lambda model: model))
        assert dumped("accumulating-backward-plan")
    finally:
        dist.destroy_process_group()
