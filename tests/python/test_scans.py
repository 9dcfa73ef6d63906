"""Scans over tuples, along any axis, against a step-by-step loop in float64."""

import pytest
import torch
from frontend import graphs
from torch._higher_order_ops.associative_scan import associative_scan
from torch.utils._pytree import tree_leaves, tree_map

import hotpass
from hotpass._runtime import nvrtc
from hotpass._runtime.host import Host


@pytest.fixture
def python_calls(monkeypatch):
    """The names that programs have called through Python."""
    names, call = [], Host.call
    monkeypatch.setattr(Host, "call", lambda *args: names.append(args[1]) or call(*args))
    return names


def assert_like_float64(compiled, reference, inputs, tolerance=2e-5):
    """Compares results and gradients, relative to the largest element of each."""

    def run(function, inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        results = tree_leaves(function(*inputs))
        floats = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
        weights = [torch.arange(x.numel()).view(x.shape).remainder(5).sub(1).to(x) for x in floats]
        torch.autograd.backward(floats, weights)
        return [*map(torch.as_tensor, results), *(x.grad for x in inputs if x.requires_grad)]

    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    for actual, wanted in zip(run(compiled, inputs), run(reference, wide), strict=True):
        if actual is None and wanted is None:
            continue
        scale = wanted.double().abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(actual.double(), wanted.double(), rtol=0, atol=tolerance * scale)


def step_by_step(combine, xs, dim, reverse=False, combine_mode=None):
    steps = range(tree_leaves(xs)[0].size(dim))
    results = []
    for step in reversed(steps) if reverse else steps:
        x = tree_map(lambda leaf, step=step: leaf.select(dim, step), xs)
        results.append(combine(results[-1], x) if results else x)
    return tree_map(lambda *rows: torch.stack(rows[::-1] if reverse else rows, dim), *results)


def linear(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def rotation(earlier, later):
    """Each result depends on both earlier members."""
    (a, b), (c, d) = earlier, later
    return a * c - b * d, a * d + b * c


def recurrence(scan, a, b, dim):
    return scan(linear, (a.sigmoid(), b), dim, combine_mode="generic")[1] * 2


def both_ways(scan, a, b, dim):
    xs = (a.cos(), a.sin())
    return scan(rotation, xs, dim, reverse=True, combine_mode="generic"), b.cumsum(dim)


def segments(scan, a, b, dim):
    def restart(earlier, later):
        total = torch.where(later["starts"], later["sum"], earlier["sum"] + later["sum"])
        return {"starts": earlier["starts"] | later["starts"], "sum": total}

    return scan(restart, {"starts": a > 1, "sum": a * b}, dim, combine_mode="generic")


def captured_and_broadcast(scan, a, b, dim):
    rate = a.mean(0).sigmoid()

    def decay(earlier, later):
        return earlier[0] + later[0], earlier[1] * rate ** later[0] + later[1]

    return scan(decay, (a[:, :1, :1].abs(), b), 0, combine_mode="generic")


def running(scan, a, b, dim):
    rounded = (2 * b).detach().round() + (b - b.detach())
    return a.logcumsumexp(dim), *rounded.cummax(dim), rounded.cummin(dim)[1], (a > 0).cumsum(dim)


def check(program, dim, shapes, device):
    compiled = hotpass.compile(lambda a, b: program(associative_scan, a, b, dim), fullgraph=True)
    for shape in shapes:
        inputs = [torch.randn(shape, device=device) for _ in range(2)]
        assert_like_float64(compiled, lambda a, b: program(step_by_step, a, b, dim), inputs)


@pytest.mark.parametrize(
    ("program", "dim"),
    [(recurrence, 1), (both_ways, 2), (segments, 0), (captured_and_broadcast, 0), (running, 1)],
)
def test_any_length_is_one_graph(program, dim, device, python_calls):
    check(program, dim, [(5, 9, 40), (2, 37, 40)], device)
    assert graphs() == 1
    assert not [name for name in python_calls if name.startswith("python.")]


def test_a_combiner_that_is_not_elementwise(device):
    def products(scan, a, b, dim):
        return scan(torch.matmul, (a * b)[..., :3] / 2, 0, combine_mode="generic")

    check(products, 0, [(6, 3, 4)], device)


def test_an_operator_with_no_rule(device):
    def combine(a, b):
        return torch.special.ndtri(torch.special.ndtr(a) * torch.special.ndtr(b))

    def joint(scan, a, b, dim):
        return scan(combine, (a * b).sigmoid() + 1, dim, combine_mode="generic")

    check(joint, 1, [(2, 5, 3)], device)


def test_pointwise_mode_keeps_narrow_floats_accurate(device):
    if device == "cpu" and torch.__version__ < "2.16":
        pytest.skip("torch wants a GPU")
    compiled = hotpass.compile(lambda x: associative_scan(torch.add, x, 0), fullgraph=True)
    ones = torch.ones(1000, 16, dtype=torch.bfloat16, device=device)
    assert torch.equal(compiled(ones), ones.float().cumsum(0).bfloat16())


def test_infinities_and_nan(device):
    def function(x):
        return [(x.logcumsumexp(dim), *x.cummax(dim), *x.cummin(dim)) for dim in (0, 1)]

    values = torch.tensor([-torch.inf] * 6 + [0, 1, 1, 200, -200, torch.inf, torch.nan])
    x = values[torch.randint(len(values), (24, 21))].to(device)
    x[:2, :2] = -torch.inf
    torch.testing.assert_close(hotpass.compile(function)(x), function(x), equal_nan=True)


def long_row(scan, a, b, dim):
    return (a.detach() * 3).logcumsumexp(dim) + b


LONG = [(recurrence, 1, (2, 300, 16)), (long_row, 2, (1, 1, 33000))]


@pytest.mark.parametrize(("program", "dim", "shape"), LONG)
def test_long_scans(program, dim, shape, device):
    check(program, dim, [shape], device)


@pytest.mark.parametrize(("program", "dim", "shape"), [*LONG, (segments, 2, (2, 3, 150))])
def test_as_cuda(program, dim, shape, emulated_cuda, dumped):
    check(program, dim, [shape], "cpu")
    assert ("scan_column" in dumped("forward-plan")) == (dim == 1)
    assert (dumped("split-scans") != dumped("privatize-scatters")) == (program is not segments)
    for source in emulated_cuda.sources:
        if "struct Tuple" in source.text:
            assert nvrtc.compile_with(nvrtc.library(), source, "sm_90").startswith(b"\x7fELF")
