"""A graph that an earlier process has traced is not traced again, and is never stale."""

import os
import re
import subprocess
import sys
import threading

import pytest
import torch
from frontend import assert_same_function, assert_same_step, twins

import hotpass
from hotpass._compat.table import MEMOS
from hotpass._lowering import aot, core, precompile, trace_cache
from hotpass._support import disk_cache


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """One entry for each time that AOTAutograd runs, starting from an empty cache."""
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path))
    seen, lower = [], aot.lower

    def counted(*args):
        seen.append(args)
        return lower(*args)

    monkeypatch.setattr(aot, "lower", counted)
    return seen


def restart_with(function, *inputs):
    torch._dynamo.reset()
    assert_same_function(function, *inputs)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def test_entry_serves_other_sizes(traces):
    for rows in (5, 9):
        restart_with(lambda x: x.softmax(-1) * torch.tensor([1.0, 2.0, 3.0]), leaf(rows, 3))
    assert len(traces) == 1


def test_changed_scalar_dtype_or_mode_gets_its_own_entry(traces):
    def scaled(factor):
        return lambda x: (x @ x) * factor

    restart_with(scaled(2), leaf(3, 3))
    restart_with(scaled(2.5), leaf(3, 3))
    restart_with(scaled(2), leaf(3, 3).double().detach())
    with torch.no_grad():
        restart_with(scaled(2), leaf(3, 3))
    assert len(traces) == 4
    restart_with(scaled(2.5), leaf(3, 3))
    assert len(traces) == 4


def test_assumption_made_in_backward_is_guarded_after_a_restart(traces):
    def function(x, y):  # repeat's backward asks whether its factor is 1
        return x.repeat(y.shape[0] - 1, 1).sin()

    torch._dynamo.reset()
    hotpass.compile(function)(leaf(3, 2), leaf(4))
    torch._dynamo.reset()
    for rows in (5, 2):
        assert_same_function(function, leaf(3, 2), leaf(rows))
    assert len(traces) == 2


def test_redefined_operator_is_traced_again(traces):
    for slope in (2, 5):

        @torch.library.custom_op("test_restart::copy", mutates_args=())
        def operator(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        operator.register_fake(torch.empty_like)
        operator.register_autograd(lambda ctx, gradient, slope=slope: gradient * slope)
        restart_with(lambda x, operator=operator: operator(x), leaf(3))
    assert len(traces) == 2


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.factor


def test_graph_is_compiled_while_dynamo_traces_if_it_is_the_same(traces, monkeypatch):
    on_main_thread, executable = [], core.Executable

    def build(*args):
        on_main_thread.append(threading.current_thread() is threading.main_thread())
        return executable(*args)

    monkeypatch.setattr(core, "Executable", build)
    monkeypatch.setattr(precompile, "_FEWEST_WEIGHTS", 1)
    for factor, builds in ((2, 1), (2, 0), (3, 1), (3, 0)):
        torch._dynamo.reset()
        on_main_thread.clear()
        model = Scaled(3, 3)
        model.factor = factor
        eager, net = twins(model)
        assert_same_step(net, eager, leaf(2, 3))
        assert on_main_thread.count(True) == builds


def test_precompiled_graph_is_dropped_if_another_rank_replaces_its_entry(traces, monkeypatch):
    class Repeats(torch.nn.Linear):
        def forward(self, y):
            return self.weight.repeat(y.shape[0] - 1, 1).sin() + y.sum()

    def start(rows):
        torch._dynamo.reset()
        eager, net = twins(Repeats(2, 3, bias=False))
        assert_same_step(net, eager, leaf(rows))

    entries, store, load = [], disk_cache.store, trace_cache.TraceCache.load

    def keep(*entry):
        entries.extend([entry] if entry[0] == "trace" else [])
        store(*entry)

    monkeypatch.setattr(precompile, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(disk_cache, "store", keep)
    start(5)
    start(2)
    assert entries[0][1] == entries[1][1]
    monkeypatch.setattr(trace_cache.TraceCache, "load", lambda c: store(*entries[0]) or load(c))
    start(5)
    assert len(traces) == 2


def test_frame_that_constructs_a_module():
    class Loss(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            torch._dynamo.graph_break()
            self.weight = weight * 2

    assert_same_function(lambda x: (Loss(x.detach()).weight * x).sum(), leaf(3))


def test_remembering_changes_no_graph(monkeypatch, dumped):
    def function(x, weight):
        for _ in range(2):
            q, k = torch.nn.functional.layer_norm(x @ weight, (4,)).transpose(0, 1).chunk(2, -1)
            x = torch.cat([q, k.contiguous()], -1).transpose(0, 1)[:, 1:].softmax(-1)
        return x.flatten(1) * 2 + 2.0

    def trace():
        monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "0")
        restart_with(function, leaf(3, 7, 4), leaf(4, 4))
        return dumped("input")

    once = trace()
    monkeypatch.setattr(MEMOS, "problem", "the test turns it off")
    assert trace() == once * 2


SCRIPT = """
import torch, hotpass
from hotpass._runtime import kernels
from hotpass._lowering import aot


traces, lower = [], aot.lower
aot.lower = lambda *args: traces.append(args) or lower(*args)
torch.manual_seed(0)
layers = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()) for _ in range(4))
net = hotpass.compile(torch.nn.Sequential(*layers))
net(torch.randn(3, 4)).sum().backward()
print(net[0][0].weight.grad.sum().item(), len(traces), kernels.compiled_count())
"""


def test_second_process_traces_and_compiles_nothing(tmp_path):
    def run():
        environment = {**os.environ, "HOTPASS_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, env=environment, text=True).split()

    gradient, *work = run()
    assert "0" not in work
    assert run() == [gradient, "0", "0"]


FACTOR = 2


@torch.compiler.allow_in_graph
@torch.no_grad()
def behind_a_decorator_of_torch(x):
    return x * FACTOR


def test_opaque_function_of_the_user_is_not_taken_for_torch(traces, monkeypatch):
    for factor in (2, 5):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        restart_with(lambda x: behind_a_decorator_of_torch(x) + 1, torch.ones(2))


def test_patched_operator_is_neither_stored_nor_served(traces, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    patches = [
        (torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, *_, **__: q * k + v),
        (torch.Tensor, "unflatten", lambda x, *args: torch.unflatten(x, *args) * 2),
        (torch.nn.functional, "linear", torch.nn.functional.linear),
    ]
    for patch in (*patches, *patches):
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            restart_with(lambda x: layer(x), leaf(2, 5, 8))
    assert len(traces) == 5


def test_operator_that_is_patched_after_compiling_is_used(monkeypatch):
    layer, x = torch.nn.MultiheadAttention(8, 2), leaf(5, 8)
    compiled = hotpass.compile(lambda x: layer(x, x, x, need_weights=False)[0])
    compiled(x)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)
    torch.testing.assert_close(compiled(x), layer(x, x, x, need_weights=False)[0])


def test_patch_that_computes_nothing_leaves_the_cache_on(traces, monkeypatch):
    for _ in range(2):
        restart_with(lambda x: x.sin(), leaf(3))
        monkeypatch.setattr(torch, "load", lambda path: None)
    assert len(traces) == 1


def test_entry_takes_the_hints_of_a_run_with_far_other_sizes(traces, dumped):
    for rows in (4, 5, 400):
        restart_with(lambda x: x.softmax(-1), leaf(rows, 3))
    assert len(traces) == 1
    assert sorted(re.findall(r"hint (\d+)", dumped("input"))) == ["4", "4", "400"]


def test_entry_is_for_one_current_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    environments = set()
    for device in (0, 1):
        monkeypatch.setattr(torch.cuda, "current_device", lambda device=device: device)
        environments.add(tuple(trace_cache.environment()))
    assert len(environments) == 2
