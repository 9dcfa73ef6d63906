"""What autograd runs behind a compiled graph, and in which order, is what it runs in eager."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hotpass
from hotpass._runtime import gradient_buckets


def same_as_eager(scenario, *args):
    def run(compile):
        torch.manual_seed(0)
        return scenario(compile, *args)

    got, want = run(hotpass.compile), run(lambda function: function)
    assert [name for name, _ in got] == [name for name, _ in want]
    torch.testing.assert_close([value for _, value in got], [value for _, value in want])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append(("custom backward", gradient))
        return 2 * gradient, None


def two_heads(x, y, shared, own):
    return (x * shared).sum(), (y * own * shared).sum()


def two_heads_and_a_write(x, y, shared, own):
    """Runs through AOTAutograd's own node."""
    return (x.mul_(2) * shared).sum(), (y * own * shared).sum()


def watch(name, tensor, log):
    tensor.register_hook(lambda gradient: log.append((name, 2 * gradient)))
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    node.register_prehook(lambda gradients: log.append((f"before {name}", None)))
    node.register_hook(lambda *gradients: log.append((f"after {name}", None)))
    if tensor.is_leaf:
        tensor.register_post_accumulate_grad_hook(lambda x: log.append((f"{name}.grad", None)))
    return node


def unused_head(compile, function, device):
    log = []
    base, far, shared, own = (nn.Parameter(torch.randn(4, device=device)) for _ in range(4))
    layer = nn.Linear(4, 4).to(device)
    layer.register_full_backward_hook(lambda *args: log.append(("module hook", None)))
    y = layer(Doubled.apply(far * base, log)).exp()
    nodes = [watch(name, x, log) for name, x in [("far", far), ("own", own), ("y", y)]]
    torch.autograd.graph.register_multi_grad_hook(
        [own, shared], lambda both: log.append(("both", [x is None for x in both]))
    )
    first, second = compile(function)(base.sin(), y, shared, own)
    for loss in (first, second, first):  # the hooks are back for a pass that does reach them
        start = len(log)
        loss.backward(retain_graph=True)
        log[start:] = sorted(log[start:], key=lambda entry: entry[0])
        for x in (base, far, shared, own, layer.weight):
            log.append(("grad", None if x.grad is None else x.grad.clone()))
    del nodes
    return log


@pytest.mark.parametrize("function", [two_heads, two_heads_and_a_write])
def test_nothing_runs_behind_an_input_of_unused_outputs(function, device):
    same_as_eager(unused_head, function, device)


def test_nothing_runs_behind_such_an_input_in_a_process_group(tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_buckets, "_MIN_BUCKET_BYTES", 1)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        same_as_eager(unused_head, two_heads, "cpu")
    finally:
        dist.destroy_process_group()


def test_unused_input_of_one_graph_that_another_has_made(device):
    def scenario(compile):
        log = []
        a, b, shared, own = (nn.Parameter(torch.randn(4, device=device)) for _ in range(4))
        b.register_hook(lambda gradient: log.append(("b", gradient + 1)))
        x, y = compile(lambda a, b: (a.sin(), b.cos()))(a, Doubled.apply(b, log))
        compile(two_heads)(x, y, shared, own)[0].backward()
        return [*log, ("a", a.grad), ("b", b.grad), ("own", own.grad)]

    same_as_eager(scenario)


def test_traced_hook_makes_no_gradient_for_an_unused_output(device):
    def function(x, y):
        doubled = 2 * y
        doubled.register_hook(lambda gradient: gradient + 1)
        return x.sin().sum(), doubled.cos().sum()

    def scenario(compile):
        log = []
        for used in (0, 1):
            x, y = (nn.Parameter(torch.randn(4, device=device)) for _ in range(2))
            compile(function)(x, y)[used].backward()
            log += [("x", x.grad), ("y", y.grad)]
        return log

    same_as_eager(scenario)


def test_none_that_eager_passes_on_reaches_the_hooks(device):
    class FirstOnly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            return first.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    def scenario(compile):
        log = []
        x, y, shared, own = (nn.Parameter(torch.randn(4, device=device)) for _ in range(4))
        own.register_hook(lambda gradient: log.append(("own", gradient)))
        FirstOnly.apply(*compile(two_heads)(x, y, shared, own)).backward()
        assert log
        return log

    same_as_eager(scenario)


def test_hook_sees_no_part_of_a_shared_weights_gradient(device):
    def scenario(compile):
        log, weight = [], nn.Parameter(torch.randn(4, 4, device=device))
        inner = compile(lambda x: (x @ weight).tanh().sum())
        weight.grad = torch.ones_like(weight)
        for _ in range(3):
            x = torch.randn(2, 4, device=device) @ weight
            x.register_hook(lambda _: log.append(("seen", weight.grad.clone())))
            inner(x).backward()
        return [*log, ("grad", weight.grad)]

    same_as_eager(scenario)


@pytest.mark.parametrize("hooked", [0, 2, 5])
def test_hook_on_a_weight_sees_the_gradients_of_later_layers_only(hooked, device):
    def scenario(compile):
        log, model = [], nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).to(device)

        def look(_):
            log.extend((k, p.grad is None or p.grad.clone()) for k, p in model.named_parameters())

        model[hooked].weight.register_post_accumulate_grad_hook(look)
        forward = compile(model)
        for _ in range(3):
            forward(torch.randn(2, 4, device=device)).sum().backward()
        return log

    same_as_eager(scenario)
