"""`float8=True`, against the same recipe written in eager torch."""

import copy
import json
import pickle
import re
import types

import pytest
import torch
import torch.nn.functional as F
from emulation import assert_compiles_for
from frontend import step
from ranks.pool import long, pool  # noqa: F401
from test_grouped import inputs_for, on_hopper, routed, swiglu
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import hotpass
from hotpass import _core
from hotpass._runtime import kernels
from hotpass._runtime.float8 import require_float8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x, dtype):
    largest = x.abs().max().float().clamp(min=1e-20)
    top = largest.new_tensor(torch.finfo(dtype).max)
    return (x.float() * (top / largest)).to(dtype).float() * (largest / top)


class Recipe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.factors, ctx.has_bias = (rounded(x, E4M3), rounded(weight, E4M3)), bias is not None
        return F.linear(*ctx.factors, bias.float() if ctx.has_bias else None).to(x.dtype)

    @staticmethod
    def backward(ctx, tangent):
        (x, weight), g = ctx.factors, rounded(tangent, E5M2)
        bias = tangent.flatten(0, -2).sum(0) if ctx.has_bias else None
        return g @ weight, g.flatten(0, -2).T @ x.flatten(0, -2), bias


def by_recipe(model, names):
    """A copy of `model` whose layers of these names follow the recipe."""
    model = copy.deepcopy(model)
    for layer in map(model.get_submodule, names):
        layer.forward = lambda x, layer=layer: Recipe.apply(x, layer.weight, layer.bias)
    return model


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_follows(compiled, reference, *inputs):
    """A number that rounds the other way moves by 6% or more, so single elements may differ. The
    recipe itself is about 4% from eager in outputs, and 7% in gradients."""
    (output, gradients), (wanted, wanted_gradients) = (
        step(model, *inputs) for model in (compiled, reference)
    )
    for actual, expected in zip([output, *gradients], [wanted, *wanted_gradients], strict=True):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert error(actual, expected) < 5e-3


def taken(model):
    """The sizes of the weights of the layers that run in float8, and the number of GEMMs."""
    entries = json.loads(hotpass.explain(model).to_json())["float8"]
    shapes = {shape.partition(" x ")[2] for entry in entries for shape in entry["shapes"]}
    return shapes, sum(entry["gemms"] for entry in entries)


class Model(nn.Module):
    def __init__(self, width=32, hidden=72, recomputes=False):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)
        self.router, self.head = nn.Linear(width, 64), nn.Linear(width, 96)
        self.recomputes = recomputes

    def mlp(self, x):
        return self.down(self.up(x).relu())

    def forward(self, ids):
        x = self.embedding(ids)
        y = checkpoint(self.mlp, x, use_reentrant=False) if self.recomputes else self.mlp(x)
        return self.head(x + y * self.router(x.detach()).sigmoid().topk(1).values)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_hidden_layers_follow_the_recipe_at_any_length(texts, tmp_path):
    model = Model()
    reference = by_recipe(model, ["up", "down"])
    hotpass.compile(model, float8=True)
    for length in (19, 8, 33):
        assert_follows(model, reference, torch.randint(50, (2, length)))
    assert len(texts) == 1
    assert taken(model) == ({"[32, 80]", "[80, 32]"}, 6)
    report = hotpass.explain(model)
    report.save_html(tmp_path / "report.html")
    assert "In FP8: 6 GEMMs" in str(report)
    assert " x [32, 80]" in (tmp_path / "report.html").read_text()


def test_backward_gets_float8_unless_it_recomputes(dumped, texts):
    ids = torch.randint(50, (2, 19))
    for recomputes in (True, False):
        model = Model(recomputes=recomputes)
        reference = by_recipe(model, ["up", "down"])
        assert_follows(hotpass.compile(model, float8=True), reference, ids)
        saved = re.findall(r"f8e4m3\[(\w+), .* = parameter", dumped("backward-plan"))
        assert sorted(saved) == ([] if recomputes else ["32", "32", "80", "80"])


def test_one_cuda_kernel_writes_both_layouts(emulated_cuda):
    layer = nn.Linear(150, 135, dtype=torch.bfloat16)
    reference = by_recipe(layer, [""])
    hotpass.compile(layer, float8=True)
    for rows in (141, 5):
        x = torch.randn(rows, 150, dtype=torch.bfloat16)
        assert_follows(layer, reference, x)
    tiled = [source for source in emulated_cuda.sources if "__shared__ f8" in source.text]
    assert len(tiled) == 2  # the input and the gradient; the weight has no second layout


@pytest.mark.parametrize("number", [0.0, float("inf"), float("nan")])
def test_zeros_stay_zeros_and_overflow_shows(number):
    layer = hotpass.compile(nn.Linear(32, 32, bias=False), float8=True)
    x = torch.zeros(4, 32)
    x[1, 1] = number
    y = layer(x)
    assert y.count_nonzero() == 0 if number == 0 else not y.isfinite().all()


def test_output_that_is_not_used_leaves_no_gradient():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    both = hotpass.compile(lambda x: (x + first(x), x + second(x)), float8=True)
    both(torch.randn(4, 32))[0].sum().backward()
    assert taken(both)[1] == 3  # two in forward
    assert second.weight.grad is None


def test_option_is_pickled_and_shares_no_cache_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path))
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    for float8 in (False, True, False, True):
        torch._dynamo.reset()
        compiled = pickle.loads(pickle.dumps(hotpass.compile(copy.deepcopy(layer), float8=float8)))
        assert (error(compiled(x), layer(x)) > 1e-2) == float8


def test_products_of_activations_are_no_layers():
    def orthogonalize(x):
        x = x @ x.T
        for _ in range(2):
            x = 1.5 * x - 0.5 * (x @ x.T).relu() @ (x @ x.T @ x)
        return x

    compiled, x = hotpass.compile(orthogonalize, float8=True), torch.randn(32, 48) / 20
    torch.testing.assert_close(compiled(x), orthogonalize(x))
    assert "In FP8: no GEMM" in str(hotpass.explain(compiled))


def sharded_follows_the_recipe():
    torch.manual_seed(0)
    model, ids = Model(), torch.randint(50, (2, 19))
    reference = by_recipe(model, ["up", "down"])
    hotpass.shard(model, stage=3, float8=True)
    (_, gradients), (_, wanted) = step(model, ids), step(reference, ids)
    assert max(error(a.full_tensor(), b) for a, b in zip(gradients, wanted, strict=True)) < 5e-3


@long
def test_sharded_model_follows_the_recipe(pool):  # noqa: F811
    pool.run(2, sharded_follows_the_recipe)


def test_bad_settings_are_errors():
    with pytest.raises(TypeError, match="float8 must be True or False"):
        hotpass.compile(nn.Identity(), float8="yes")
    with pytest.raises(ValueError, match="use one at a time"):
        hotpass.compile(nn.Identity(), float8=True, check=True)


def test_older_gpu_is_an_error(monkeypatch):
    card = types.SimpleNamespace(target=_core.Target(True, 86))
    monkeypatch.setattr(kernels, "toolchain", lambda device: card)
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(4, device="cuda:0")
    with pytest.raises(hotpass.CompileError, match=r"capability 8\.9 on .* cuda:0 has 8\.6"):
        require_float8([x])


def assert_gated_layer_follows_the_recipe(device, rows, width, hidden):
    """Its gate, and the largest magnitudes of what that gives, can be epilogues."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = (
                nn.Linear(width, 2 * hidden, False),
                nn.Linear(hidden, width, False),
            )

        def forward(self, x):
            return x + self.down(swiglu(self.up(x)))

    model = Gated().to(device, torch.bfloat16)
    reference = by_recipe(model, ["up", "down"])
    x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
    exact = tree_leaves(step(copy.deepcopy(model).float(), x.float()))
    hotpass.compile(model, float8=True)
    for _ in range(2):  # the first step times the ways
        actual, expected = tree_leaves(step(model, x)), tree_leaves(step(reference, x))
        for ours, recipes, truth in zip(actual, expected, exact, strict=True):
            assert error(ours, truth) < 1.1 * error(recipes, truth)
            # Hopper's fast sums are 0.2% off. That alone makes the next casts round otherwise,
            # and moves the recipe's own gradients by 4%.
            assert device == "cuda" or error(ours, recipes) < 0.03
    assert taken(model) == ({f"[{width}, {2 * hidden}]", f"[{hidden}, {width}]"}, 5)


@long
def test_epilogues_on_emulated_tensor_cores(emulated_cuda, monkeypatch):
    monkeypatch.setenv("HOTPASS_SKIP", "gemm-library")
    assert_gated_layer_follows_the_recipe("cpu", 131, 144, 64)
    gemms = [source for source in emulated_cuda.sources if "gemm_f8" in source.name]
    assert len(gemms) == 3
    assert_compiles_for(gemms[0], "sm_90")


@on_hopper
@pytest.mark.parametrize("skipped", ["", "gemm-library"])
def test_epilogues_on_a_gpu(monkeypatch, skipped):
    monkeypatch.setenv("HOTPASS_SKIP", skipped)
    assert_gated_layer_follows_the_recipe("cuda", 6151, 3088, 6160)


class GroupedRecipe(torch.autograd.Function):
    """One scale for all the rows, and one for all the experts."""

    @staticmethod
    def forward(ctx, x, weights, ends):
        ctx.saved = rounded(x, E4M3), rounded(weights, E4M3), ends
        return torch.ops.hotpass.grouped_mm(*ctx.saved).to(x.dtype)

    @staticmethod
    def backward(ctx, tangent):
        (x, weights, ends), g, ops = ctx.saved, rounded(tangent, E5M2), torch.ops.hotpass
        return ops.grouped_mm(g, weights.mT, ends), ops.grouped_weight_gradient(x, g, ends), None


def assert_experts_follow_the_recipe(device, sizes):
    def layer(multiply):
        def run(x, ids, weights):
            order, place, ends = torch.ops.hotpass.route(ids, len(weights))
            rows = torch.ops.hotpass.spread_rows(x, order, place, ids.size(1))
            return multiply(rows, weights.mT, ends)

        return run

    x, _, ids, weights, _ = inputs_for(device, 2, sizes=sizes)
    compiled = hotpass.compile(layer(torch.ops.hotpass.grouped_mm), float8=True)
    tangent = torch.randn(ids.numel(), weights.size(1), device=device, dtype=x.dtype)
    # Then one expert gets no rows, and some rows get no expert.
    for routing in (ids, torch.where(ids == 1, len(weights), ids)):
        actual, expected = (
            (y := f(x, routing, weights), *torch.autograd.grad(y, [x, weights], tangent))
            for f in (compiled, layer(GroupedRecipe.apply))
        )
        assert max(map(error, actual, expected)) < 8e-3  # the sums are rounded to bfloat16 twice
    assert taken(compiled)[1] == 3


def test_experts_follow_the_recipe():
    assert_experts_follow_the_recipe("cpu", (50, 2, 3, 48, 32))


def test_experts_on_emulated_tensor_cores(emulated_cuda):
    assert_experts_follow_the_recipe("cpu", (210, 2, 3, 144, 72))
    gemms = [source for source in emulated_cuda.sources if "grouped_gemm" in source.name]
    assert len(gemms) == 3
    assert_compiles_for(gemms[-1], "sm_90")


@on_hopper
def test_experts_on_a_gpu():
    assert_experts_follow_the_recipe("cuda", (4099, 3, 5, 3088, 3096))


def test_gated_experts_are_near_eager():
    inputs = inputs_for("cpu", 2, dtype=torch.float32, sizes=(50, 2, 3, 48, 32), bias=True)
    compiled = hotpass.compile(routed(swiglu), float8=True)
    leaves = [x for x in inputs if x.requires_grad]
    actual, expected = (
        (y := f(*inputs), *torch.autograd.grad(y, leaves, y.detach()))
        for f in (compiled, routed(swiglu))
    )
    assert max(map(error, actual, expected)) < 0.2
    assert taken(compiled)[1] == 6


def plan_on_gpu(rows, width, hidden, capability=90):
    def matrix(a, b):
        return f"bf16[{a}, {b}]{{{b}, 1}}@cuda:0"

    text = f"""symbol n min 2 hint {rows}
        func @main(%n: int(n), %x: {matrix("n", width)}, %w: {matrix(width, hidden)}) {{
          %y: {matrix("n", hidden)} = aten.mm.default(%x, %w)
          return (%y)
        }}"""
    targets = {-1: _core.Target(False), 0: _core.Target(True, capability, 132)}
    options = _core.Options(targets, verify=True, float8=True)
    return _core.Compilation(text, options).forward().listing


def test_gpu_takes_only_the_gemms_that_gain():
    assert "scaled_matmul" in plan_on_gpu(8192, 5120, 13824)
    assert "scaled_matmul" not in plan_on_gpu(8192, 768, 768)
    assert "scaled_matmul" not in plan_on_gpu(64, 5120, 13824)
    with pytest.raises(RuntimeError, match=r"8\.9"):
        plan_on_gpu(8192, 5120, 13824, capability=80)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs a GPU with float8",
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(3072, 4096), (3001, 8219)], ids=str)
def test_on_a_gpu(dtype, sizes):
    layer = nn.Linear(*sizes, device="cuda", dtype=dtype)
    reference = by_recipe(layer, [""])
    hotpass.compile(layer, float8=True)
    for rows in (4099, 7, 512):
        x = torch.randn(rows, sizes[0], device="cuda", dtype=dtype, requires_grad=True)
        tangent = torch.randn(rows, sizes[1], device="cuda", dtype=dtype)
        actual, expected = (
            (y := model(x), *torch.autograd.grad(y, [x, *model.parameters()], tangent))
            for model in (layer, reference)
        )
        assert max(map(error, actual, expected)) < 5e-3
    assert taken(layer)[1] == 3
