import copy
import gc
import inspect
import json
import logging
import logging.handlers
import weakref

import pytest
import torch
from frontend import through_backend
from torch import nn

import hotpass
from hotpass._lowering import aot
from hotpass._report.overlap import overlap_in
from hotpass._report.profiles import Span
from hotpass._support import errors, history

both = pytest.mark.parametrize("compile", [hotpass.compile, through_backend])


@pytest.fixture(autouse=True)
def no_past(monkeypatch):
    monkeypatch.setattr(history, "everything", history.History())


def facts(*compiled):
    return json.loads(hotpass.explain(*compiled).to_json())


def line(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_step_is_accounted_for(device):
    def loss(x, weight):
        hidden = (x @ weight).tanh()
        return hidden.sort(0).values.square().sum()

    compiled = hotpass.compile(loss)
    weight = torch.randn(32, 64, device=device, requires_grad=True)
    for rows in (100, 256, 300):  # the first two are timed
        compiled(torch.randn(rows, 32, device=device), weight).backward()
    report = facts(compiled)
    (graph,) = report["graphs"]
    assert (report["version"], graph["calls"]) == (1, 3)
    assert all(seconds > 0 for seconds in graph["compile_seconds"].values())
    assert all(action["seconds"] > 0 for action in graph["actions"])
    assert {action["direction"] for action in graph["actions"]} == {"forward", "backward"}

    matmul, tanh, sort = graph["actions"][:3]
    assert (matmul["executor"], matmul["flops"]) == ("matmul", 2 * 256 * 32 * 64)
    assert (tanh["operators"], tanh["lines"]) == (["aten.tanh.default"], [line(loss, 1)])
    assert (tanh["bytes"], tanh["after"]) == (2 * 4 * 256 * 64, 0)
    assert tanh["name"] in graph["code"][tanh["name"]]
    assert (sort["executor"], sort["reason"]) == ("aten", "it has no rule")
    assert report["source"][line(loss, 1)] == "hidden = (x @ weight).tanh()"
    assert report["bandwidth"][tanh["device"]] > 0

    memory = graph["memory"]
    assert sum(holding["bytes"] for holding in memory["at_peak"]) == memory["peak_bytes"]
    assert set(memory["timeline"]["input"]) == {4 * (256 * 32 + 32 * 64)}
    assert memory["timeline"]["gradient"][-1] == 4 * 32 * 64
    saved = [h for h in memory["at_peak"] if (h["role"], h["line"]) == ("saved", line(loss, 2))]
    assert sum(holding["bytes"] for holding in saved) >= 8 * 256 * 64  # the sort's indices


def test_buffer_and_copy_go_by_the_line_that_made_their_value():
    def function(x):
        scaled = x * 2
        mean = scaled.mean(1)
        return scaled, mean

    def copy(x):
        return x.t().contiguous()

    compiled = hotpass.compile(function), hotpass.compile(copy)
    for each in compiled:
        each(torch.ones(8, 16))
    held = {h["line"]: h["bytes"] for h in facts(compiled[0])["graphs"][0]["memory"]["at_peak"]}
    assert held == {"": 512, line(function, 1): 512, line(function, 2): 32}
    assert facts(compiled[1])["graphs"][0]["actions"][0]["lines"] == [line(copy, 1)]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.half().nextafter(-x.half()), "its steps are those of the 16-bit format"),
        (lambda x: (x @ x).sin(), "that one is not generated code"),
        (lambda x: x.cumsum(1).view(32, 128).sum(1), "they run over different rows and columns"),
        (lambda x: x.cumsum(1).flip(0) + 1, "it needs elements that other threads"),
    ],
)
def test_reason_is_given(function, reason):
    compiled = hotpass.compile(function)
    compiled(torch.randn(64, 64))
    assert facts(compiled)["graphs"][0]["actions"][-1]["reason"].startswith(reason)


@both
def test_breaks_and_recompiles_have_their_lines(compile):
    def function(x, mode):
        if mode == "double":
            x = x * 2
        if x.sum() > 0:
            x = x.sin()
        return x + 1

    compiled = compile(function)
    for mode in ("double", "plain"):
        compiled(torch.ones(3), mode)
    recompile, graph_break = facts(compiled)["notes"]
    assert (recompile["kind"], recompile["line"]) == ("recompile", line(function, 1))
    assert "mode == 'double'" in recompile["reason"]
    assert (graph_break["kind"], graph_break["line"]) == ("break", line(function, 3))
    assert "Data-dependent branching" in graph_break["reason"]
    assert "1. Nothing fuses across the graph break at test_explain.py" in str(
        hotpass.explain(compiled)
    )


def test_slow_call_is_advised_against():
    def function(x):
        return x.i0()

    compiled = hotpass.compile(function)
    compiled(torch.ones(3))
    (advice,) = facts(compiled)["advice"]
    assert advice.startswith("i0 at test_explain.py") and "hotpass.executor" in advice


def test_graph_after_a_break_is_named_as_resumed():
    def f(x):
        x = x.cos()
        torch._dynamo.graph_break()
        return x.sin()

    compiled = hotpass.compile(f)
    compiled(torch.ones(2))
    assert facts(compiled)["graphs"][1]["function"].endswith(" (resumed)")


@pytest.mark.parametrize("after_a_checkpoint", [False, True])
def test_report_fits_a_screen(after_a_checkpoint, monkeypatch):
    """A checkpoint fixes the order of Dynamo's variants, so that each compile has one reason."""

    class Choppy(nn.Linear):
        def forward(self, x, name):
            x = super().forward(x) * len(name)
            torch._dynamo.graph_break()
            return x.sin()

    monkeypatch.setattr(errors, "_warned", set())
    torch._C._dynamo.eval_frame._set_lru_cache(not after_a_checkpoint)
    net = hotpass.compile(Choppy(2, 2))
    with pytest.warns(hotpass.RecompileWarning):
        for length in range(1, 7):
            net(torch.ones(2), "long " * 30 * length)
    lines = str(hotpass.explain(net)).splitlines()
    assert len(lines) <= 36 and max(map(len, lines)) <= 100
    assert "has caused 5 more compiles" in " ".join(map(str.strip, lines))


def test_each_model_has_a_report_of_its_own():
    first = hotpass.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    second, other = copy.deepcopy(first), hotpass.compile(lambda x: x.cos())
    assert "compiled nothing" in str(hotpass.explain(first))
    for compiled in (first, second, other):
        compiled(torch.ones(2))
    counts = [len(facts(*c)["graphs"]) for c in ([first], [nn.Sequential(second)], [other], [])]
    assert counts[:3] == [1, 1, 1] and counts[3] in (2, 3)
    (graph,) = facts(first)["graphs"]
    assert (graph["function"], graph["line"]) == ("Sequential", "")  # none of it is user code
    with pytest.raises(ValueError, match="Linear is not compiled"):
        hotpass.explain(first[0])
    with pytest.raises(TypeError, match="not int"):
        hotpass.explain(3)


def test_each_torch_compile_has_a_report_of_its_own():
    class Cosine(nn.Module):
        def forward(self, x):
            return x.cos()

    def sine(x):
        torch._dynamo.graph_break()
        return x.sin()

    wrapped, in_place = through_backend(nn.Tanh()), Cosine()
    in_place.compile(backend="hotpass")
    called, uncalled = through_backend(sine), through_backend(sine)
    for compiled in (wrapped, in_place, torch.no_grad()(called)):
        compiled(torch.ones(2))
    reports = [
        facts(compiled) for compiled in (wrapped, in_place, torch.no_grad()(called), uncalled)
    ]
    assert [r["executors"].get("fusion", {}).get("operators", []) for r in reports] == [
        ["aten.tanh.default"],
        ["aten.cos.default"],
        ["aten.sin.default"],
        [],
    ]
    assert [len(report["notes"]) for report in reports] == [0, 0, 1, 0]
    assert [(graph["function"], graph["line"]) for graph in reports[0]["graphs"]] == [("Tanh", "")]


def test_profile_shows_kernels_by_name(device):
    compiled, x = hotpass.compile(lambda x: (x @ x).sin()), torch.ones(64, 64, device=device)
    compiled(x)
    with torch.profiler.profile() as profile:
        with pytest.raises(ValueError, match="has not finished"):
            hotpass.explain(compiled, profile=profile)
        compiled(x)
    report = json.loads(hotpass.explain(compiled, profile=profile).to_json())
    assert report["graphs"][0]["actions"][-1]["name"] in [event.name for event in profile.events()]
    assert 0 < report["overlap"]["computing_seconds"] <= report["overlap"]["seconds"]
    assert "no collectives" in str(hotpass.explain(compiled, profile=profile))
    with pytest.raises(TypeError, match="not str"):
        hotpass.explain(compiled, profile="trace.json")


def test_history_keeps_no_model_alive():
    net = hotpass.compile(nn.Linear(2, 2))
    net(torch.ones(2)).sum().backward()
    report, weight = hotpass.explain(net), weakref.ref(net.weight)
    del net
    gc.collect()
    assert weight() is None and "1 graph" in str(report)


def test_fallback_and_layers_with_side_effects_are_noted(monkeypatch):
    class Layer(nn.Sequential):
        def forward(self, x, cache):
            cache.append(x * len(cache))
            return super().forward(x)

    stack = nn.ModuleList(Layer(nn.Linear(2, 2)) for _ in range(3))

    def function(x):
        cache = []
        for layer in stack:
            x = layer(x, cache)
        return x, cache

    monkeypatch.setenv("HOTPASS_STRICT", "0")
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(aot, "lower", None)
    compiled = hotpass.compile(function)
    with pytest.warns(hotpass.FallbackWarning):
        compiled(torch.ones(2))
    fallback, layers = facts(compiled)["notes"]
    assert fallback["kind"] == "fallback" and "not callable" in fallback["reason"]
    assert (layers["kind"], layers["line"]) == ("layers", line(function, 3))


def test_no_more_is_exposed_than_is_communicated(monkeypatch):
    spans = [Span("aten::mm", 0.0, 0.1)], [Span("gloo:all_gather", 0.2, 0.4)]
    monkeypatch.setattr("hotpass._report.overlap.read_profile", lambda profile: spans)
    overlap = overlap_in(None)
    assert overlap.exposed_seconds == overlap.communicating_seconds == 0.4 - 0.2


def test_log_goes_through_logging(monkeypatch):
    logger, handler = logging.getLogger("hotpass"), logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.DEBUG)
    try:
        hotpass.compile(lambda x: x.erf() * 1.0625)(torch.ones(3))
    finally:
        logger.setLevel(logging.NOTSET)
    kernel, graph = [(record.levelname, record.getMessage()) for record in handler.buffer]
    assert kernel[0] == "DEBUG" and "hotpass_erf_mul" in kernel[1]
    assert graph[0] == "INFO" and __file__ in graph[1]


def test_page_escapes_names_and_source(tmp_path):
    def function(x):
        return x.sin()  # <script>alert(1)</script>

    compiled = hotpass.compile(function)
    compiled(torch.ones(3))
    hotpass.explain(compiled).save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
