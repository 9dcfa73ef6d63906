"""The report names true causes, and each piece of its advice works when it is followed."""

import functools
import json
import os
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from frontend import graphs, through_backend
from test_explain import facts, no_past  # noqa: F401
from torch import nn
from torch._dynamo.variables import TensorVariable

import hotpass
from hotpass._report import advice as rules
from hotpass._report.profiles import Span
from hotpass._support import errors


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def advice(compiled, about):
    return [sentence for sentence in facts(compiled)["advice"] if about in sentence]


def recompiles(compiled):
    return [note for note in facts(compiled)["notes"] if note["kind"] == "recompile"]


def in_library(source, tmp_path):
    """The function `f` of an installed module with this source."""
    file = tmp_path / "site-packages" / "library.py"
    file.parent.mkdir()
    file.write_text(f"import torch\n{source}\n")
    scope = {}
    exec(compile(file.read_text(), str(file), "exec"), scope)
    return scope["f"]


@pytest.mark.filterwarnings("ignore::hotpass.RecompileWarning")
@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_recompile_in_a_loop_with_a_pass_without_gradients(compile):
    state = types.SimpleNamespace(tags=[])

    def function(x):
        return x.sin() if torch.is_grad_enabled() else x.sin() * len(state.tags)

    compiled, x = compile(function), torch.ones(2, requires_grad=True)
    for step in range(4):
        compiled(x)
        state.tags.append(step)
        with torch.no_grad():
            compiled(x)
    first, *later = recompiles(compiled)
    assert first["cause"] == "mode" and len(later) == 3
    assert all("len(state.tags)" in note["reason"] for note in later)


def test_recompile_is_blamed_on_the_nearest_variant():
    def function(x, first, second, third):
        return x * len(first + second + third)

    compiled, x = hotpass.compile(function), torch.ones(2)
    for words in ("aaa", "bbb", "aac", "cbb"):
        compiled(x, *words)
    assert [note["reason"][-12:] for note in recompiles(compiled)[1:]] == [
        "third == 'a'",
        "first == 'b'",
    ]


def test_recompile_for_an_input_that_is_no_longer_a_view():
    compiled = hotpass.compile(lambda x: x.sin())
    compiled(torch.ones(6, 4).view(2, 3, 4))
    compiled(torch.ones(2, 3, 4))
    (note,) = recompiles(compiled)
    assert note["reason"] == "this no longer holds: an input is a view"


def test_changing_value():
    def function(x, names):
        return x * len(names)

    compiled = hotpass.compile(function)
    with pytest.warns(hotpass.RecompileWarning, match="pass in a tensor"):
        for count in range(1, 6):
            compiled(torch.ones(2), ["name"] * count)
    assert advice(compiled, "outside the compiled code, and pass in a tensor")

    before, followed = graphs(), hotpass.compile(lambda x, count: x * count)
    for count in range(1, 6):
        followed(torch.ones(2), torch.tensor(len(["name"] * count)))
    assert graphs() == before + 1 and not advice(followed, "more compiles")


def test_changing_shape():
    def chunked(x):
        return sum(x[:, start : start + 4].sum(1) for start in range(0, x.shape[1], 4))

    compiled, lengths = hotpass.compile(chunked), (3, 6, 10, 14, 18)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hotpass.RecompileWarning)
        for length in lengths:
            compiled(torch.ones(2, length, 2))
    (sentence,) = advice(compiled, "more compiles")
    assert "Pad the inputs" in sentence and "tensor" not in sentence

    torch._dynamo.reset()
    before, followed = graphs(), hotpass.compile(chunked)
    for length in lengths:
        followed(F.pad(torch.ones(2, length, 2), (0, 0, 0, -length % 12)))
    assert graphs() == before + 2 and not advice(followed, "more compiles")


def test_graph_break():
    compiled = hotpass.compile(lambda x: x.sin() * sorted(x.cos().tolist())[0])
    compiled(torch.ones(2))
    assert advice(compiled, "Write that line with tensor operations")
    followed = hotpass.compile(lambda x: x.sin() * x.cos().min())
    followed(torch.ones(2))
    assert not facts(followed)["notes"] and len(facts(followed)["graphs"]) == 1


def test_no_advice_to_rewrite_a_library_or_a_deliberate_break(tmp_path):
    library = in_library(
        "def f(x, names):\n"
        "    y = x.i0() * len(names)\n"
        "    torch._dynamo.graph_break()\n"
        "    return y if hash(str(y)) else x",
        tmp_path,
    )
    untraced = torch.compiler.disable(torch.cos)
    compiled = hotpass.compile(lambda x, names: untraced(library(x, names)).sin())
    for count in range(4):
        compiled(torch.ones(3), ["name"] * count)
    report = facts(compiled)
    assert {note["kind"] for note in report["notes"]} == {"break", "recompile"}
    assert all(s.endswith("Give it a kernel with hotpass.executor.") for s in report["advice"])


def test_tracing_that_fails(monkeypatch):
    hotpass.compile(lambda x: -x)(torch.ones(2))  # so that Hotpass's own patches are in place

    @functools.wraps(call_method := TensorVariable.call_method)
    def failing(tensor, tx, name, *rest):
        if name == "erfc":
            raise NotADirectoryError
        return call_method(tensor, tx, name, *rest)

    def function(x):
        y = x.cos()
        return y.erfc().sin()

    monkeypatch.setenv("HOTPASS_STRICT", "0")
    monkeypatch.setattr(TensorVariable, "call_method", failing)
    compiled = hotpass.compile(function)
    with pytest.warns(hotpass.FallbackWarning):
        compiled(torch.ones(2))
    assert advice(
        compiled,
        f"test_advice.py:{function.__code__.co_firstlineno + 2} runs eagerly. Move that line",
    )

    apart = torch.compiler.disable(lambda y: y.erfc())
    followed = hotpass.compile(lambda x: apart(x.cos()).sin())
    followed(torch.ones(2))
    assert len(facts(followed)["graphs"]) == 2 and not advice(followed, "eagerly")


def test_slow_call():
    @hotpass.executor(torch.ops.aten.special_spherical_bessel_j0)
    def bessel(x):
        return x.sin() / x

    def function(x):
        return torch.special.spherical_bessel_j0(x)

    as_it_is = hotpass.compile(function)
    with_kernel = hotpass.compile(function, executors=[bessel])
    rewritten = hotpass.compile(lambda x: x.sin() / x)
    for compiled in (as_it_is, with_kernel, rewritten):
        compiled(torch.ones(3))
    assert advice(as_it_is, "Write it with operators that fuse, or give it a kernel")
    assert "aten" not in {*facts(with_kernel)["executors"], *facts(rewritten)["executors"]}


def test_digamma_is_no_matmul():
    compiled = hotpass.compile(lambda x: x.digamma())
    compiled(torch.ones(3))
    assert advice(compiled, "is left to ATen")


def test_large_peak(monkeypatch):
    def peak(**settings):
        torch._dynamo.reset()
        layers = (
            layer for _ in range(8) for layer in (nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        )
        net = hotpass.compile(nn.Sequential(*layers), **settings)
        net(torch.ones(512, 16)).sum().backward()
        return facts(net)["graphs"][0]["memory"]["peak_bytes"], advice(net, "memory_budget")

    monkeypatch.setattr(rules, "_LARGE_PEAK", 1000)
    before, advised = peak()
    after, advised_again = peak(memory_budget=before * 9 // 10)
    assert advised and after < before and not advised_again


def test_float32_matmuls(monkeypatch):
    monkeypatch.setattr(rules, "_has_tensor_cores", lambda device: True)
    x, compiled = torch.ones(64, 64), hotpass.compile(lambda x: x @ x)
    compiled(x)
    assert advice(compiled, "torch.autocast")
    followed = hotpass.compile(lambda x: x @ x)
    with torch.autocast("cpu"):
        followed(x)
    names = [action["name"] for action in facts(followed)["graphs"][0]["actions"]]
    assert not any("matmul f32" in name for name in names) and not advice(followed, "autocast")


@pytest.mark.parametrize(("compute_seconds", "is_advised"), [(0.1, True), (0.4, False)])
def test_exposed_collectives(monkeypatch, compute_seconds, is_advised):
    """A larger batch computes for longer beside the same collective."""
    spans = [Span("aten::mm", 0.0, compute_seconds)], [Span("gloo:all_reduce", 0.0, 0.4)]
    monkeypatch.setattr("hotpass._report.overlap.read_profile", lambda profile: spans)
    report = json.loads(hotpass.explain(profile=object()).to_json())
    assert any("larger batch" in sentence for sentence in report["advice"]) == is_advised


class Counting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))

    def forward(self, x, seen=None, depth=None):
        if seen is not None:
            seen.append(x)
            depth = torch.tensor(len(seen))
        return super().forward(x) / depth


def test_layers_that_are_traced_one_by_one():
    layers, x = nn.ModuleList(Counting() for _ in range(5)), torch.ones(2, requires_grad=True)

    def counted_inside(x):
        seen = []
        for layer in layers:
            x = layer(x, seen)
        return x

    def counted_outside(x):
        x = x * 1
        for index, layer in enumerate(layers):
            x = layer(x, depth=torch.tensor(index + 1))
        return x

    compiled, followed = hotpass.compile(counted_inside), hotpass.compile(counted_outside)
    torch.testing.assert_close(compiled(x), followed(x))
    assert advice(compiled, "each of 5 Counting, since it reads a list that each layer appends to")
    assert "Traced 2 of 5 Counting\n" in str(hotpass.explain(followed))
    assert not facts(followed)["notes"]


def test_one_odd_layer_is_named_and_is_no_reason_for_a_note():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU()) for _ in range(5)))
    net[3][1].negative_slope = 0.5
    hotpass.compile(net)(torch.ones(2, requires_grad=True) * 1)
    reasons = {"it differs in self[1].negative_slope": 1}
    assert facts(net)["graphs"][0]["layers"] == [
        {"name": "Sequential", "calls": 5, "traced": 3, "reasons": reasons}
    ]
    assert not facts(net)["notes"]


def test_no_path_inside_torch_or_hotpass(tmp_path):
    net = nn.Sequential(nn.Conv1d(2, 2, 1), hotpass.compile(nn.Tanh()))
    net[0].register_forward_hook(torch.compiler.disable(lambda *args: None))
    hotpass.compile(net)
    for training in (True, False):
        with torch.set_grad_enabled(training):
            net(torch.ones(2, 2, 2))
    report = hotpass.explain(net)
    report.save_html(tmp_path / "page.html")
    for text in (report.to_json(), (tmp_path / "page.html").read_text()):
        assert not any(os.path.dirname(package.__file__) in text for package in (torch, hotpass))


def test_plan_counts_the_scores_of_a_reference_implementation():
    from torch.nn.attention.flex_attention import flex_attention

    compiled = hotpass.compile(lambda q: flex_attention(q, q, q), executors=["aten"])
    compiled(torch.ones(1, 2, 256, 16))
    report = facts(compiled)
    assert report["graphs"][0]["memory"]["peak_bytes"] >= 2 * 256 * 256 * 4
    assert "flex_attention" in report["executors"]["aten"]["operators"]


class Opaque(nn.Module):
    @torch.compiler.disable
    def work(self, x):
        return x.sin()

    def forward(self, x):
        return self.work(x)


def test_model_that_runs_nothing_compiled(monkeypatch):
    with pytest.raises(hotpass.CompileError, match="no part of Opaque runs compiled"):
        hotpass.compile(Opaque())(torch.ones(2))
    torch._dynamo.reset()
    monkeypatch.setenv("HOTPASS_STRICT", "0")
    net = hotpass.compile(Opaque())
    with pytest.warns(hotpass.FallbackWarning, match="no part of Opaque") as seen:
        for _ in range(3):
            net(torch.ones(2))
    assert [warning.filename for warning in seen] == [__file__]


def test_models_that_have_nothing_to_compile_are_no_failure():
    class Outer(Opaque):
        work = torch.compiler.disable(lambda self, x: inner(x))

    inner, x = hotpass.compile(lambda x: x.sin()), torch.ones(2)
    assert hotpass.compile(nn.Identity())(x) is x
    torch.testing.assert_close(hotpass.compile(Outer())(x), x.sin())
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(hotpass.compile(Opaque())(x), x.sin())


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_error_under_fsdp_names_the_way_that_works(mesh):
    from torch.distributed.fsdp import fully_shard

    def sharded():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        for part in (*net, net):
            fully_shard(part, mesh=mesh)
        return net

    with pytest.raises(hotpass.CompileError, match=r"test_advice.*FSDP.*compile on each layer"):
        hotpass.compile(sharded(), fullgraph=True)(torch.ones(2, 4))
    net = sharded()
    for layer in net:
        hotpass.compile(layer, fullgraph=True)
    net(torch.ones(2, 4)).sum().backward()
    assert graphs() > 0 and not advice(net, "FSDP")
