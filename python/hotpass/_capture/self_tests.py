"""On a release of torch that Hotpass has not been tested with, tries each shortcut before its use.

A name can stay while its meaning changes, which no probe sees. So each program here is one that
goes wrong if its feature no longer sees all that torch does. A pass is cached.
"""

import contextlib
import copy
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import counters

from hotpass._capture import tracer
from hotpass._capture.graphs import compile_graph
from hotpass._capture.settings import quiet_logs
from hotpass._compat.features import Feature
from hotpass._compat.table import COMPILER, FEATURES, is_tested
from hotpass._compat.threads import register_fake_device
from hotpass._support import disk_cache, history
from hotpass._support.errors import summarize

Compile = Callable[[Any], Any]

_KIND = "self-test"
_UNTRIED = "its self-test has not run yet"

_lock = threading.Lock()
_thread = threading.local()
_pending = [] if is_tested(torch.__version__) else [f for f in FEATURES if f.self_test]


def run_pending() -> None:
    """Turns off the features that fail. Call it before taking Dynamo's lock."""
    if not _pending or hasattr(_thread, "is_testing"):
        return
    if compile_lock._is_owned():  # type: ignore[attr-defined]  # inside another compiler's trace
        _hold_back()
        return
    register_fake_device()
    # A new thread has none of the caller's modes: autocast, no_grad, saved-tensor hooks.
    with _lock, ThreadPoolExecutor(1) as pool:
        _hold_back()
        while _pending:
            feature = _pending[0]
            if COMPILER.is_on and feature.problem in (None, _UNTRIED):
                feature.problem = None
                if failure := pool.submit(failure_of, feature).result():
                    feature.turn_off(f"its self-test failed ({failure})")
            _pending.pop(0)


def _hold_back() -> None:
    for feature in _pending:
        if feature.is_on and feature is not COMPILER:
            feature.problem = _UNTRIED


def failure_of(feature: Feature) -> str | None:
    """How the feature's program differs from eager, if it does."""
    key = f"{feature.name} {torch.__version__} {torch.version.git_version} {sys.version}"
    if disk_cache.load(_KIND, key):
        return None
    program = globals()[str(feature.self_test)]
    try:
        with _leaving_no_trace():
            expected = program(lambda function: function)
            torch.testing.assert_close(program(_compile), expected, rtol=1e-4, atol=1e-5)
            if not counters["stats"]["unique_graphs"]:
                return "nothing was compiled"
    except Exception as error:
        return summarize(error)
    disk_cache.store(_KIND, key, b"passed")
    return None


@tracer.extend_for
def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return compile_graph(graph, inputs, retry_on=(Exception,))


def _compile(function: types.FunctionType) -> Any:
    function.__code__ = function.__code__.replace()  # Dynamo keeps what it compiles on the code
    return torch.compile(function, backend=_backend)


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Keeps the programs out of the user's report and out of Dynamo's statistics."""
    _thread.is_testing = True
    everything, history.everything = history.everything, history.History()
    active = history.active.set(history.History())  # as under `hotpass.compile`: failures raise
    counted = copy.deepcopy(counters)
    counters.clear()
    try:
        with quiet_logs(), torch.compiler.set_stance("default"), torch.device("cpu"):
            yield
    finally:
        counters.clear()
        counters.update(counted)
        history.everything = everything
        history.active.reset(active)
        del _thread.is_testing


def _values(*shape: int, start: float = 0) -> Tensor:
    """Numbers of no pattern, which leave the user's random generator alone."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float32) + start).square().sin().view(shape)


class _Tally:
    count = 0


class _Scale(nn.Module):
    def __init__(self, start: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(_values(4, start=start))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class _Layer(nn.Module):
    def __init__(self, index: int, effect: Callable[[Any], object]) -> None:
        super().__init__()
        self.scale, self.effect, self.shift = _Scale(index + 1), effect, 1

    def forward(self, x: Tensor) -> Tensor:
        self.effect(self)
        return self.scale(x) + self.shift


def training_step(compile: Compile) -> list[Any]:
    """Gradients, a write into an input, a new length, and a hook that is added later."""
    scale, results = _Scale(1), []
    step = compile(lambda x, total: (scale(x).tanh().sum(), total.add_(x.sum()))[0])
    for rows in (3, 5):
        total = torch.zeros((), dtype=torch.float32)
        loss = step(_values(rows, 4), total)
        results += [loss, total, *torch.autograd.grad(loss, scale.weight)]
        scale.register_forward_hook(lambda module, args, output: output * 2)
    return results


def stacks_of_layers(compile: Compile) -> list[Any]:
    """Layers that append to a list, that write an attribute, and one that differs after a step."""
    log: list[int] = []
    tally = _Tally()

    def count(layer: Any) -> None:
        tally.count += 1

    effects = (lambda layer: log.append(1), count, lambda layer: None)
    stacks = [nn.Sequential(*(_Layer(i, effect) for i in range(4))) for effect in effects]
    noisy = compile(lambda x: stacks[1](stacks[0](x)) * len(log))
    quiet = compile(lambda x: stacks[2](x))
    x = _values(3, 4)
    with torch.no_grad():
        results = [noisy(x), len(log), tally.count, quiet(x)]
        vars(stacks[2][3])["shift"] = 2
        return [*results, quiet(x)]


def branches_in_a_loop(compile: Compile) -> list[Any]:
    def function(x: Tensor) -> Tensor:
        negative = x < 0
        for _ in range(2):
            x = x + 1 if negative.any() else x * 2
        return x

    compiled = compile(function)
    return [compiled(x) for x in (_values(4), _values(4).abs(), _values(4))]


def counters_on_modules(compile: Compile) -> list[Any]:
    layer, results = _Layer(0, lambda layer: None), []
    step = compile(lambda x: layer(x))
    for shift in (2, 3, 4):
        layer.shift = shift
        results.append(step(_values(4)))
    return results


def new_leaves(compile: Compile) -> list[Any]:
    """One that stays inside the graph, and one that is returned and asked for its gradient."""
    scale = _Scale(1)
    inside = compile(lambda x: scale(x.sin().requires_grad_()).sum())
    returned = compile(lambda x: (leaf := x.sin().requires_grad_(), scale(leaf).sum()))
    leaf, loss = returned(_values(4))
    (loss + inside(_values(4))).backward()
    return [leaf.grad, scale.weight.grad]


def counts_of_choices(compile: Compile) -> list[Any]:
    def count(scores: Tensor) -> Tensor:
        return torch.bincount(scores.topk(2).indices.flatten(), minlength=4)

    return [compile(count)(_values(5, 4))]


def whole_steps(compile: Compile) -> list[Any]:
    scale = _Scale(1)
    optimizer = torch.optim.AdamW(scale.parameters(), lr=0.1)

    def train(x: Tensor) -> Tensor:
        (scale.weight * x).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(scale.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    step, norms = compile(train), []
    for rate in (0.1, 0.3):
        optimizer.param_groups[0]["lr"] = rate
        norms.append(step(_values(4, start=rate)))
    return [norms, scale.weight, optimizer.state[scale.weight]]


def restarts(compile: Compile) -> list[Any]:
    """One graph twice, then graphs that differ from it only in a constant or in strides."""

    def run(x: Tensor, power: int) -> Any:
        return compile(lambda x: (x**power).t().contiguous())(x)

    x = _values(4, 4)
    return [run(x, 2), run(x, 2), run(x, 3), run(x.t(), 2)]


def repeated_views(compile: Compile) -> list[Any]:
    """The same operators on tensors that differ only in strides, offset or dtype."""

    def function(x: Tensor) -> list[Tensor]:
        parts = (x[1:], x[:-1], x[1:].mT, x[1:].mT.contiguous(), x[1:].double())
        return [(part * 2).flatten(1)[:, len(x) - 1 :] for part in parts]

    results = compile(function)(_values(3, 4, 4))
    return [*results, *(result.stride() for result in results)]
