"""What autograd runs behind a compiled graph, and in which order, is what it runs in eager."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotpass
from hotpass._runtime import gradient_buckets
from hotpass._runtime.eager_rerun import Rerun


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


@pytest.mark.parametrize("function", [two_heads, two_heads_and_a_write])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_behind_an_input_of_unused_outputs_does_not_recompute(
    function, reentrant, device
):
    def scenario(compile):
        base, far, shared, own = (nn.Parameter(torch.randn(3, 4, device=device)) for _ in range(4))
        branch = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).to(device)
        compiled, log = compile(function), []
        for used in (0, 1, 0):
            y = checkpoint(branch, far, use_reentrant=reentrant)
            compiled(base.sin(), y, shared, own)[used].backward()
            log.append(("batches", branch[1].num_batches_tracked.clone()))
            log.append(("grad", None if far.grad is None else far.grad.clone()))
        return log

    same_as_eager(scenario)


class Tapped(nn.Module):
    """Returns two hidden states, a head that nothing else uses, and a loss."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4))

    def forward(self, x):
        first = self.layers[0](x).tanh()
        head = self.layers[1](first).sum()
        second = self.layers[2](first).tanh()
        loss = self.layers[3](second).square().sum()
        return {"second": second, "loss": loss, "first": first, "head": head}


@pytest.mark.parametrize("hooked", [["first"], ["head"], ["second", "head", "first", "loss"]])
@pytest.mark.parametrize("looks_at", ["gradients", "all", "all, and scales", "order"])
def test_hook_on_an_output_follows_the_gradients_of_later_weights(hooked, looks_at, device):
    def scenario(compile):
        model, log = Tapped().to(device), []
        weights = [layer.weight for layer in model.layers]

        def hook(name, gradient):
            log.append((name, gradient.clone() if "all" in looks_at else None))
            for w in weights if looks_at != "order" else ():
                log.append(("grad", None if w.grad is None else w.grad.clone()))
            return 3 * gradient if "scales" in looks_at else None

        for k, w in enumerate(weights if looks_at != "gradients" else ()):
            w.register_hook(lambda gradient, k=k: log.append((f"weight {k}", gradient.clone())))
            w.register_post_accumulate_grad_hook(lambda w, k=k: log.append((f"done {k}", None)))
        forward = compile(model)
        for _ in range(2):
            outputs = forward(torch.randn(3, 4, device=device))
            for name in hooked:
                outputs[name].register_hook(functools.partial(hook, name))
            (outputs["loss"] + outputs["head"]).backward()
            log += [("result", w.grad.clone()) for w in weights]
        return log

    same_as_eager(scenario)


@pytest.mark.parametrize("updated_by", ["weights", "outputs"])
def test_weights_may_be_updated_between_the_hooks_on_outputs(updated_by, device):
    def scenario(compile):
        model = Tapped().to(device)

        def update(*unused):
            for w in model.parameters():
                if w.grad is not None:
                    w.data -= w.grad
                    w.grad = None

        for w in model.parameters() if updated_by == "weights" else ():
            w.register_post_accumulate_grad_hook(update)
        outputs = compile(model)(torch.randn(3, 4, device=device))
        for name in ("first", "second"):
            outputs[name].register_hook(update if updated_by == "outputs" else torch.clone)
        (outputs["loss"] + outputs["head"]).backward()
        update()
        return list(model.named_parameters())

    same_as_eager(scenario)


def test_hook_on_an_output_that_is_overwritten_later_counts_for_earlier_ones(device):
    def f(x, w):
        total = x.sin()
        hidden = (x * w).tanh()
        total += hidden
        return total, hidden

    def scenario(compile):
        x, w = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
        total, hidden = compile(f)(x, w)
        log = []
        total.register_hook(lambda gradient: 3 * gradient)
        hidden.register_hook(lambda gradient: log.append(("hidden", gradient.clone())))
        total.sum().backward()
        return [*log, ("x", x.grad), ("w", w.grad)]

    same_as_eager(scenario)


def test_hook_on_an_output_needs_no_rerun_unless_it_could_tell(device, monkeypatch):
    monkeypatch.setattr(Rerun, "repeat", lambda *args, **kwargs: pytest.fail("it reran"))
    model, seen = Tapped().to(device), []
    outputs = hotpass.compile(model)(torch.randn(3, 4, device=device))
    outputs["head"].register_hook(lambda gradient: seen.append(gradient.item()))
    outputs["first"].register_hook(lambda gradient: seen.append("first"))
    (outputs["loss"] + 2 * outputs["head"]).backward()
    assert seen == [2, "first"]


def test_hook_on_an_output_refuses_a_gradient_that_it_cannot_have_yet(device):
    model = Tapped().to(device)
    last = model.layers[3].weight
    outputs = hotpass.compile(model)(torch.randn(3, 4, device=device))
    outputs["first"].register_hook(lambda gradient: last.grad)
    with pytest.raises(RuntimeError, match="used again after the graph"):
        (outputs["loss"] + last.norm()).backward()
