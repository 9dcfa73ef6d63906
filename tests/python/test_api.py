import copy
import inspect
import io
import logging
import threading
import warnings

import pytest
import torch
from frontend import assert_same_step, graphs, through_backend, twins
from torch import nn

import hotpass
from hotpass._lowering import core
from hotpass._support import progress


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.label = "net"

    def forward(self, x, scale=2.0):
        return self.linear(x).tanh() * scale


def here():
    """The caller's line, as messages give it."""
    return inspect.currentframe().f_back.f_lineno


def test_module_is_compiled_in_place():
    net = Net()
    keys, calls = list(net.state_dict()), []
    net.register_forward_hook(lambda *args: calls.append("hook"))
    eager, compiled = twins(net)
    assert compiled is net
    assert (type(net), net.label, list(net.state_dict())) == (Net, "net", keys)
    assert list(inspect.signature(net.forward).parameters) == ["x", "scale"]
    assert_same_step(net, eager, torch.randn(5, 4))
    assert (graphs(), calls) == (1, ["hook", "hook"])


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copy_trains_its_own_weights(duplicate):
    eager, net = twins(Net())
    x = torch.randn(5, 4)
    net(x)
    other = duplicate(net)
    assert_same_step(other, eager, x)
    assert type(other.forward) is type(net.forward)
    assert net.linear.weight.grad is None


def test_decorator_keeps_the_name_and_binds_as_a_method():
    class Scaled:
        factor = 3

        @hotpass.compile(fullgraph=True)
        def apply(self, x):
            """Scales."""
            return x * self.factor

    assert (Scaled.apply.__name__, Scaled.apply.__doc__) == ("apply", "Scales.")
    assert Scaled().apply(torch.ones(2)).tolist() == [3, 3]
    assert graphs() == 1


def test_compiled_parts_join_the_graph_around_them():
    inner, double = hotpass.compile(Net()), hotpass.compile(lambda x: x * 2)
    outer = hotpass.compile(hotpass.compile(lambda x: double(inner(x))), fullgraph=True)
    x = torch.randn(5, 4)
    torch.testing.assert_close(outer(x), Net.forward(inner, x) * 2)
    assert graphs() == 1


@pytest.mark.parametrize(
    ("target", "settings", "error", "message"),
    [
        (3, {}, TypeError, "a module or a function, not int"),
        (Net, {}, TypeError, "an instance, not the class Net"),
        (abs, {"fullgraph": "yes"}, TypeError, "fullgraph must be True or False"),
        (abs, {"mode": "max-autotone"}, ValueError, "did you mean 'max-autotune'"),
        (abs, {"options": {"shape_pading": True}}, ValueError, "did you mean 'shape_padding'"),
    ],
)
def test_wrong_settings_are_named(target, settings, error, message):
    with pytest.raises(error, match=message):
        hotpass.compile(target, **settings)


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
@pytest.mark.parametrize(
    "settings",
    [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True, "permute_fusion": True}}],
)
def test_settings_of_inductor_are_accepted(compile, settings):
    assert compile(lambda x: x + 1, **settings)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_wrong_call_gets_the_error_of_eager_and_is_forgotten(fullgraph):
    eager, net = twins(Net(), fullgraph=fullgraph)
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(5x7 and 4x3\)"):
        net(torch.randn(5, 7))
    with pytest.raises(TypeError, match="unexpected keyword argument 'shift'"):
        net(torch.randn(5, 4), shift=1)
    assert_same_step(net, eager, torch.randn(5, 4))
    assert graphs() == 1


def test_graph_break_under_fullgraph_gives_the_line_and_a_remedy():
    def function(x):
        return x + 1 if x.sum() > 0 else x

    line = here() - 2
    with pytest.raises(hotpass.CompileError, match=rf"test_api.py:{line} .*\n.*torch.cond") as info:
        hotpass.compile(function, fullgraph=True)(torch.ones(2))
    assert len(str(info.value)) < 700
    assert info.value.__context__ is None


@pytest.fixture
def broken_core(monkeypatch):
    def refuse(*args):
        raise ValueError("no such kernel")

    monkeypatch.setattr(core, "Executable", refuse)


@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(compile, broken_core, monkeypatch):
    monkeypatch.setenv("HOTPASS_STRICT", "0")
    monkeypatch.setattr("hotpass._support.errors._warned", set())
    eager, net = twins(Net(), compile)
    with pytest.warns(hotpass.FallbackWarning, match=r"test_api.py:\d+ .*no such kernel") as seen:
        assert_same_step(net, eager, torch.randn(5, 4))
        assert_same_step(net, eager, torch.randn(1, 4))
    assert [w.category for w in seen].count(hotpass.FallbackWarning) == 1


def test_strict_mode_raises_instead(broken_core):
    with pytest.raises(hotpass.CompileError, match="no such kernel"):
        hotpass.compile(Net())(torch.randn(5, 4))


def test_crash_in_the_tracer_leaves_the_frame_to_eager(monkeypatch):
    @torch.library.custom_op("test_api::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    @halve.register_fake
    def _(x):
        raise KeyError("a bug in the fake kernel")

    monkeypatch.setenv("HOTPASS_STRICT", "0")
    function, line = hotpass.compile(lambda x: halve(x) + 1), here()
    with pytest.warns(hotpass.FallbackWarning, match=f"test_api.py:{line}") as seen:
        results = [function(torch.ones(2)).tolist() for _ in range(2)]
    assert results == [[1.5, 1.5]] * 2
    assert len(seen) == 1


def test_interrupted_compile_can_be_tried_again(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    eager, net = twins(Net())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(core, "Executable", interrupt)
        net(torch.randn(5, 4))
    assert_same_step(net, eager, torch.randn(5, 4))
    assert "HotpassGraph" in net(torch.randn(5, 4)).grad_fn.name()


def test_threads_share_a_compiled_function():
    function = hotpass.compile(lambda x: x.sin().sum())
    inputs = [torch.randn(3 + i, 4, requires_grad=True) for i in range(4)]
    threads = [threading.Thread(target=lambda x=x: function(x).backward()) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([x.grad for x in inputs], [x.cos() for x in inputs])


def test_nothing_is_printed_and_torch_keeps_its_settings(capfd):
    settings = torch._dynamo.config.get_config_copy(), torch._functorch.config.get_config_copy()
    level = logging.getLogger("torch._dynamo").level
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        hotpass.compile(lambda x: x * 2 if x.sum().item() > 0 else x)(torch.ones(2))
    assert capfd.readouterr() == ("", "")
    assert torch._dynamo.config.get_config_copy() == settings[0]
    assert torch._functorch.config.get_config_copy() == settings[1]
    assert logging.getLogger("torch._dynamo").level == level


def test_repeated_recompiles_get_one_warning_with_the_value_and_line():
    def function(x, tag):
        return x + len(tag)

    line = here() - 2
    compiled = hotpass.compile(function)
    with pytest.warns(hotpass.RecompileWarning, match=f"test_api.py:{line} .*tag == ") as seen:
        results = [compiled(torch.zeros(()), "a" * n).item() for n in range(7)]
    assert results == list(range(7))
    assert len(seen) == 1


def test_models_of_other_sizes_do_not_make_each_other_symbolic(dumped):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

    for width in (4, 6):
        model = Scaled(width, 3)
        model.scale = width**-0.5
        eager, compiled = twins(model)
        assert_same_step(compiled, eager, torch.randn(5, width))
    assert dumped("input").count("symbol ") == 2  # the batch of each
    assert "f64" not in dumped("input")


class Terminal(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.written = threading.Event()

    def flush(self):
        self.written.set()


@pytest.mark.parametrize(
    ("is_terminal", "rank", "shown"), [(True, "0", True), (True, "1", False), (False, "0", False)]
)
def test_progress_line_is_only_for_a_terminal_on_rank_zero(monkeypatch, is_terminal, rank, shown):
    terminal = Terminal(is_terminal)
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0)
    monkeypatch.setenv("RANK", rank)
    with progress.progress():
        terminal.written.wait(60 if shown else 0.1)
    assert ("Hotpass is compiling" in terminal.getvalue()) == shown
    assert "\n" not in terminal.getvalue()
