"""The tests that test_mock_replay.py runs in a process whose GPU is the mock.

Each compares what the mock was given to run, with CUDA graphs and without. Addresses count too.
"""

import gc
import threading

import pytest
import torch
import torch.distributed as dist
from mock_gpu import counter
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import hotpass
from hotpass._compat.table import CUDA_GRAPHS
from hotpass._runtime import capturing, gradient_buckets, nvrtc

STEPS = 15


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)
        self.between = between

    def forward(self, x):
        return x + self.down(self.between(self.up(x).tanh()))


class Stack(nn.Module):
    def __init__(self, between=lambda x: x, layers=6):
        super().__init__()
        self.blocks = nn.ModuleList(Block(between) for _ in range(layers))

    def forward(self, x, scale=None):
        x = x if scale is None else x * scale
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()


def batch(rows=50):
    return torch.empty(rows, 64, device="cuda", dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def skip_templates(monkeypatch):
    """They are slow to compile, and the mock cannot read their machine code."""

    def compile_with(compiler, source, architecture):
        return b"" if source.is_template else real(compiler, source, architecture)

    real = nvrtc.compile_with
    monkeypatch.setattr(nvrtc, "compile_with", compile_with)


def prepared(step, make=Stack):
    capturing.prepare()
    model = hotpass.compile(make().to("cuda", torch.bfloat16))
    run(model, step, 3, captures=False)
    return model


def run(model, step, steps=STEPS, *, captures=True):
    """The hash of all the work, and the launches and replays of the last step."""
    gc.collect()
    torch.cuda.empty_cache()
    counter("trace").value, held = 0, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CUDA_GRAPHS, "problem", None if captures else "a test says so")
        for number in range(steps):
            counter("launches").value = counter("replays").value = 0
            step(model, number, held)
            model.zero_grad()
    return counter("trace").value, counter("launches").value, counter("replays").value


def compare(step, make=Stack, steps=STEPS, broken=0):
    """Gives the last step's launches without graphs, and its launches and replays with them."""
    model, counter("broken").value = prepared(step, make), 0
    expected, direct, none = run(model, step, steps, captures=False)
    trace, launches, replays = run(model, step, steps)
    assert (trace, none, counter("broken").value) == (expected, 0, broken)
    return direct, launches, replays


def plain(model, number, held):
    model(batch()).backward()


def test_step_is_a_few_launches():
    direct, launches, replays = compare(plain)
    assert direct > 50
    assert launches + replays <= 8


def test_lengths_that_take_turns_each_get_their_graphs():
    def step(model, number, held):
        model(batch(50 + 9000 * (number % 3))).backward()

    direct, launches, replays = compare(step, steps=3 * STEPS)
    assert launches + replays < direct / 3


def test_new_lengths_capture_nothing():
    before = counter("captures").value
    run(prepared(plain), lambda model, n, _: model(batch(51 + n)).backward())
    assert counter("captures").value == before


def test_kernels_follow_inputs_and_numbers_that_change():
    def step(model, number, held):
        held.append(batch())
        held.append(model(held[-1], torch.tensor(number + 0.5)))
        held[-1].backward()

    before = counter("updates").value
    assert compare(step, steps=40)[2] > 0
    assert counter("updates").value > before


def test_small_workspace_does_not_move_with_what_each_step_leaves():
    class Attending(nn.Module):
        def forward(self, x):
            for _ in range(6):
                x = nn.functional.scaled_dot_product_attention(x, x, x) * 0.5
            return x

    def step(model, number, held):
        held.append(torch.empty(1, device="cuda"))
        model(batch()[None, None])

    assert run(prepared(step, Attending), step)[2] > 0


def test_gemm_whose_operand_keeps_moving_leaves_the_graph():
    def step(model, number, held):
        held.append(batch())
        with torch.no_grad():
            model(held[-1])

    direct, launches, _ = compare(step, steps=40)
    assert 0 < launches < direct / 3


def test_several_forwards_wait_for_their_backwards():
    def step(model, number, held):
        for loss in [model(batch()) for _ in range(3)]:
            loss.backward(retain_graph=number % 2 == 0)

    assert compare(step)[2] >= 6


def test_convolutions_join_graphs():
    def make():
        layers = [m for _ in range(5) for m in (nn.Conv2d(16, 16, 3, padding=1), nn.SiLU())]
        return nn.Sequential(*layers)

    def step(model, number, held):
        model(torch.empty(8, 16, 32, 32, device="cuda", dtype=torch.bfloat16)).sum().backward()

    direct, launches, _ = compare(step, make)
    assert launches < direct / 3


def test_aten_calls_join_graphs():
    direct, launches, replays = compare(plain, lambda: Stack(lambda x: x.sort(-1).values))
    assert launches + replays <= 10 < direct


def test_aten_call_that_cannot_be_captured_runs_between_graphs(monkeypatch):
    def waits(operator, *args):
        return call(lambda *_: torch.cuda.current_stream().synchronize(), *args)

    call = capturing.call
    monkeypatch.setattr(capturing, "call", waits)
    direct, launches, _ = compare(plain, lambda: Stack(lambda x: x.sort(-1).values, 1), broken=1)
    assert launches < direct


@pytest.mark.parametrize("wait", [torch.cuda.synchronize, torch.accelerator.synchronize])
def test_thread_that_waits_for_the_device_neither_fails_nor_stops_captures(wait):
    def log():
        while not done.wait(0.001):
            try:
                wait()
            except RuntimeError as error:
                errors.append(error)

    done, errors, logger = threading.Event(), [], threading.Thread(target=log)
    model, counter("broken").value = prepared(plain), 0
    counter("capture_microseconds").value = 20_000
    logger.start()
    try:
        _, launches, replays = run(model, plain)
    finally:
        done.set()
        logger.join()
        counter("capture_microseconds").value = 0
    assert (errors, counter("broken").value) == ([], 0)
    assert launches + replays <= 8


def test_capture_that_fails_is_tried_again():
    def step(model, number, held):
        counter("refuses_captures").value = number < 8
        plain(model, number, held)

    assert run(prepared(plain), step, 30)[2] > 0


def test_nothing_is_held_between_steps():
    def step(model, number, held):
        plain(model, number, held)
        model.zero_grad()
        held.append(torch.cuda.memory_allocated())
        assert len(set(held)) == 1

    run(prepared(plain), step)


def test_small_forwards_that_wait_hold_only_what_they_saved():
    model = prepared(plain)
    before = torch.cuda.memory_allocated()
    losses = [model(batch()) for _ in range(100)]
    assert (torch.cuda.memory_allocated() - before) / len(losses) < 1 << 19


def test_peak_is_that_of_allocating_each_buffer_in_time(monkeypatch):
    def peak():
        torch._dynamo.reset()
        model = prepared(plain)
        torch.cuda.reset_peak_memory_stats()
        run(model, lambda model, *_: model(batch(1 << 20)).backward())
        return torch.cuda.max_memory_allocated()

    with_graphs = peak()
    monkeypatch.setenv("HOTPASS_SKIP", "replay")
    assert with_graphs <= 1.01 * peak()


def test_backward_that_hands_out_buckets_is_replayed_between_them(monkeypatch):
    def step(model, number, held):
        order.clear()
        weights = [block.up.weight for block in model.blocks]
        note = lambda _: order.append(counter("replays").value)  # noqa: E731
        hooks = [weight.register_post_accumulate_grad_hook(note) for weight in weights]
        plain(model, number, held)
        for hook in hooks:
            hook.remove()

    order = []
    monkeypatch.setattr(gradient_buckets, "_MIN_BUCKET_BYTES", 60_000)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        direct, launches, _ = compare(step)
    finally:
        dist.destroy_process_group()
    assert launches < direct / 3
    assert order[0] < order[-1]


def test_running_out_of_memory_frees_what_the_run_has_taken():
    model = prepared(plain)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        model(batch(1 << 26))
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    assert run(model, plain)[2] > 0
