"""Our dense GEMM and its epilogues: on emulated tensor cores, and on any Hopper GPU."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from emulation import assert_compiles_for
from programs import BF16, Maker, assert_as_accurate_as_eager
from test_grouped import on_hopper, programs_for
from torch.utils._pytree import tree_leaves

import hotpass
from hotpass import _core
from hotpass._runtime import autotune, nvrtc


def linear(x, w, b):
    return F.linear(x, w, b)


def gelu_mlp(x, w, b, v):
    return F.gelu(F.linear(x, w, b)) @ v.T


def swiglu(x, w, b, v):
    gate, up = F.linear(x, w, b).chunk(2, -1)
    return (F.silu(gate) * up) @ v[:, : gate.size(1)].T


def rope(half):
    def rotate(x, w, b):
        heads = F.linear(x, w, b).unflatten(1, (-1, 2 * half))
        angles = x.detach()[:, None, :1].float() * torch.arange(2 * half, device=x.device)
        first, second = heads.chunk(2, -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return heads * cos + torch.cat([-second, first], -1) * sin, cos, sin

    return rotate


def residual_norm(x, w, b, v):
    total = x.float() + F.linear(x, w, b) @ v.T
    return total, F.layer_norm(total, total.shape[1:]).to(x.dtype)


def odd_head(x, w):
    logits = (x @ w.T)[:, :-7].contiguous()
    return logits, F.cross_entropy(logits.float(), x[:, 0].gt(0).long())


def magnitudes(x, w, b):
    h = F.linear(x, w, b)
    return h.float().abs().amax(0).detach(), (h @ w).float().square().sum(1)


def wide_norm(x):
    """As a weight's gradient and its norm are under autocast."""
    x = x.detach()
    if x.dtype == torch.float64 or (x.is_cpu and not torch.compiler.is_compiling()):
        gradient = (x.T @ x[:, :64]).to(torch.promote_types(x.dtype, torch.float32))
    else:
        gradient = torch.mm(x.T, x[:, :64], torch.float32)
    return gradient, gradient.square().sum()


LAYERS = {
    "gelu": gelu_mlp,
    "swiglu": swiglu,
    "rope-64": rope(64),
    "rope-32": rope(32),
    "residual-norm": residual_norm,
    "odd-head": odd_head,
    "magnitudes": magnitudes,
}


def inputs_for(layer, device, rows, width, hidden, dtype=BF16):
    new = Maker(device)
    shapes = [(hidden, width), (hidden,), (width, hidden)]
    weights = [torch.randn(shape, device=device) * shape[-1] ** -0.5 for shape in shapes]
    inputs = [new(rows, width, dtype=dtype), *(torch.nn.Parameter(w.to(dtype)) for w in weights)]
    return inputs[: layer.__code__.co_argcount]


def epilogues_of(program):
    """For each choice between cuBLASLt and our GEMM, the code of its epilogue."""
    return re.findall(r"(?m)^or\nmatmul.*\nwith the epilogue.*\n((?:  .*\n)*)", program.listing)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("gelu", ["math.flushed_exp2"], ["reduce_column"]),
        ("swiglu", ["input #1"], []),
        ("rope-64", ["input #1"], []),
        ("residual-norm", ["math.add"], []),
        ("odd-head", ["sum_exp"], []),
        ("magnitudes", ["reduce_column.max", "reduce_row.add"], []),
    ],
)
def test_a_large_gemm_keeps_both_forms(name, forward, backward, texts):
    hotpass.compile(LAYERS[name])(*inputs_for(LAYERS[name], "cpu", 77, 256, 512))
    large = texts[0].replace("hint 77", "hint 65536")
    for program, wanted in zip(programs_for(90, large), (forward, backward), strict=True):
        epilogues = "".join(epilogues_of(program))
        assert [word for word in wanted if word not in epilogues] == [], program.listing
    for program in (*programs_for(90, texts[0]), *programs_for(80, large)):
        assert "epilogue" not in program.listing


def force(way, monkeypatch):
    """Makes this the winner of every timing, unless it is None."""
    choices = SimpleNamespace(load=lambda *_: way, store=lambda *_: None)
    monkeypatch.setattr(autotune, "disk_cache", choices)
    monkeypatch.setattr(autotune, "_known", {})


def settled(function, inputs):
    """The function, compiled, after enough steps for each choice to have been made."""
    compiled = hotpass.compile(function)
    for _ in range(20):
        results = tree_leaves(compiled(*inputs))
        torch.autograd.grad(sum(each.sum() for each in results), inputs)
    return compiled


def test_cublas_may_sum_a_bias_gradient_on_other_gpus(texts):
    hotpass.compile(linear)(*inputs_for(linear, "cpu", 77, 256, 512))
    _, backward = programs_for(80, texts[0].replace("hint 77", "hint 65536"))
    assert re.search(
        r"(?m)^or\n#\d+: bf16\[512, 256\].*, #\d+: bf16\[.*512\].* = matmul", backward.listing
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("way", [0, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: torch.addmm(b, x, w.T.contiguous()),
        lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
        lambda x, w, b: F.gelu(x @ w.T, approximate="tanh") @ b,
    ],
)
def test_both_ways_of_a_library_epilogue(function, way, monkeypatch):
    monkeypatch.setenv("HOTPASS_CUDA_TARGET", "compute_80")
    monkeypatch.setattr(nvrtc, "toolchain", functools.cache(nvrtc.Nvrtc))
    force(way, monkeypatch)
    compiled = settled(function, inputs_for(linear, "cuda", 8192, 512, 1024))
    for rows in (8192, 8191):
        assert_as_accurate_as_eager(function, inputs_for(linear, "cuda", rows, 512, 1024), compiled)


def test_a_mask_is_saved_where_an_epilogue_spares_writing_the_product(texts):
    def leaky_mlp(x, w, b, v):
        return F.leaky_relu(F.linear(x, w, b)) @ v.T

    hotpass.compile(leaky_mlp)(*inputs_for(leaky_mlp, "cpu", 77, 256, 512))
    forward, _ = programs_for(90, texts[0].replace("hint 77", "hint 65536"))
    assert sorted(re.findall(r"(\w+) = store", epilogues_of(forward)[0])) == ["bf16", "bool"]


@pytest.mark.parametrize(("width", "stores"), [(2048, 2), (1024, 1)])
def test_a_deep_gemm_of_backward_writes_the_activation_again(width, stores, texts):
    hotpass.compile(gelu_mlp)(*inputs_for(gelu_mlp, "cpu", 7, width, 256))
    _, backward = programs_for(90, texts[0].replace("hint 7", "hint 65536"))
    assert epilogues_of(backward)[0].count("bf16 = store") == stores


def test_an_activation_that_backward_writes_again(emulated_cuda, only_ours):
    assert_as_accurate_as_eager(gelu_mlp, inputs_for(gelu_mlp, "cpu", 9, 2048, 16))


def tanh_gelu(x, w, b):
    return F.gelu(F.linear(x, w, b), approximate="tanh")


@pytest.mark.parametrize(
    ("function", "applies"),
    [
        (tanh_gelu, True),
        (lambda x, w, b: F.gelu(F.linear(x, w, b)), False),
        (lambda x, w, b: 2 * tanh_gelu(x, w, b), False),
        (lambda x, w, b: tanh_gelu(x, w, b).T.contiguous(), False),
        (lambda x, w, b: F.gelu(tanh_gelu(x, w, b), approximate="tanh"), False),
    ],
)
def test_cublas_may_apply_its_gelu_on_other_gpus(function, applies, texts):
    hotpass.compile(function)(*inputs_for(tanh_gelu, "cpu", 77, 256, 512))
    forward, _ = programs_for(80, texts[0].replace("hint 77", "hint 65536"))
    assert ("either" in forward.listing) == applies, forward.listing


def test_gradients_of_normalized_heads_are_written_side_by_side_at_once(texts):
    def normalized(x, w):
        q, k, v = F.linear(x, w).unflatten(1, (-1, 64)).split([4, 2, 2], 1)
        return F.rms_norm(q, (64,)), F.rms_norm(k, (64,)), 2 * v

    hotpass.compile(normalized)(*inputs_for(normalized, "cpu", 77, 256, 512))
    _, backward = programs_for(90, texts[0])
    assert backward.listing.count("reduce_row") == 2
    assert re.findall(r"(\w+) = store", backward.listing) == ["bf16"] * 3


@pytest.fixture
def only_ours(monkeypatch):
    monkeypatch.setenv("HOTPASS_SKIP", "gemm-library")


def assert_right_and_compiles(emulator, function, inputs, *configurations):
    assert_as_accurate_as_eager(function, inputs)
    gemms = [source for source in emulator.sources if "gemm" in source.name]
    assert [c for c in configurations if not any(re.search(c, s.text) for s in gemms)] == []
    assert_compiles_for(gemms[0], "sm_90")


@pytest.mark.parametrize(
    ("name", "sizes", "configurations"),
    [
        ("gelu", (277, 72, 328), ["kTileColumns = 192, kCluster = 2", "kReducesColumns = true"]),
        ("swiglu", (477, 8, 464), ["kTileColumns = 256, kCluster = 2, kParts = 2"]),
        ("rope-32", (77, 8, 192), ["kCluster = 1, kParts = 2, kPartRun = 32"]),
        ("residual-norm", (45, 8, 3592), ["kSplits = true", "inputs.in"]),
        ("odd-head", (45, 8, 136), [r"\.write_unaligned", "sum_exponentials\\(v"]),
    ],
)
def test_on_emulated_tensor_cores(name, sizes, configurations, emulated_cuda, only_ours):
    inputs = inputs_for(LAYERS[name], "cpu", *sizes)
    assert_right_and_compiles(emulated_cuda, LAYERS[name], inputs, *configurations)


def test_only_the_last_tiles_are_split(emulated_cuda, only_ours):
    """Three tiles meet two multiprocessors."""
    emulated_cuda.target = _core.Target(cuda=True, capability=90, processors=2)
    inputs = [x.requires_grad_(False) for x in inputs_for(linear, "cpu", 9, 4096, 576)]
    assert_right_and_compiles(emulated_cuda, linear, inputs, "kTileColumns = 192", "kSplits = true")


def test_float32_result_on_emulated_tensor_cores(emulated_cuda, only_ours):
    inputs = [x.detach() for x in inputs_for(wide_norm, "cpu", 3600, 72, 136, torch.float16)]
    assert_right_and_compiles(
        emulated_cuda, wide_norm, inputs, "kSplits = true", "using Result = f32"
    )


@on_hopper
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", [*LAYERS, "wide-norm"])
def test_any_size_on_a_gpu(name, dtype, only_ours):
    function = LAYERS.get(name, wide_norm)
    compiled = hotpass.compile(function)
    hidden = 1664 if "rope" in name else 1648
    for rows in (9001, 3, 130, 1031):
        assert_as_accurate_as_eager(
            function, inputs_for(function, "cuda", rows, 264, hidden, dtype), compiled
        )
    assert "hotpass_gemm" in hotpass.explain(compiled).to_json()


@on_hopper
@pytest.mark.parametrize("way", [None, 0, 1])
@pytest.mark.parametrize("name", ["gelu", "residual-norm"])
def test_either_way_gives_the_right_result(name, way, monkeypatch):
    force(way, monkeypatch)
    compiled = settled(LAYERS[name], inputs_for(LAYERS[name], "cuda", 8191, 512, 2048))
    for rows in (8191, 5, 8191, 8191, 8191, 8191, 8191, 8191, 8000):
        assert_as_accurate_as_eager(
            LAYERS[name], inputs_for(LAYERS[name], "cuda", rows, 512, 2048), compiled
        )
    assert "hotpass_gemm" in hotpass.explain(compiled).to_json()


@on_hopper
def test_operands_at_any_address(only_ours):
    def shifted(tensor):
        return F.pad(tensor.detach().flatten(), (1, 0))[1:].view(tensor.shape).requires_grad_()

    def gated(x, w, b, gate):
        return F.linear(x, w, b).relu() * gate

    x, w, b, _ = inputs_for(gelu_mlp, "cuda", 333, 72, 72)
    assert_as_accurate_as_eager(gated, [shifted(each) for each in (x, w, b, x)])


@on_hopper
def test_dropout_is_the_same_in_both_directions(only_ours):
    x, w, b, _ = inputs_for(gelu_mlp, "cuda", 333, 72, 264)
    y = hotpass.compile(lambda: F.dropout(F.linear(x, w, b).sigmoid(), 0.25))()
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    expected = F.linear(x, w, b).sigmoid() * (y != 0) / 0.75
    torch.testing.assert_close(y, expected, rtol=2e-2, atol=1e-2)
    gradients = [torch.autograd.grad(each.float().mean(), b) for each in (y, expected)]
    torch.testing.assert_close(*gradients, rtol=2e-2, atol=0)


@on_hopper
def test_the_last_tiles_are_split_on_a_gpu(only_ours):
    assert_as_accurate_as_eager(gelu_mlp, inputs_for(gelu_mlp, "cuda", 4300, 4096, 2040))


@on_hopper
def test_split_sums_are_the_same_in_every_run(only_ours):
    inputs = inputs_for(gelu_mlp, "cuda", 20001, 264, 520)
    compiled = hotpass.compile(gelu_mlp)
    runs = [torch.autograd.grad(compiled(*inputs), inputs, inputs[0].detach()) for _ in range(8)]
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)
