"""Streams, events, asynchronous copies and several devices behave as in eager."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from frontend import graphs, through_backend
from torch import nn
from torch.compiler import disable

import hotpass
from hotpass._lowering import precompile
from hotpass._runtime import kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
both_entry_points = pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
DELAY = 300_000_000  # cycles, for which the GPU falls behind the host


@both_entry_points
def test_wait_for_a_stream_breaks_the_graph(compile, device, dumped):
    side = torch.Stream(device)

    def function(x):
        x = x.sin()
        side.synchronize()
        return x.cos()

    x = torch.randn(8, device=device)
    torch.testing.assert_close(compile(function)(x), function(x))
    assert graphs() == 2
    assert "streams." not in dumped("input")


@both_entry_points
def test_block_for_a_stream_is_entered_around_its_work(compile, monkeypatch):
    inside = torch.zeros(())
    monkeypatch.setattr(torch.cuda.StreamContext, "__enter__", disable(lambda _: inside.fill_(1)))
    monkeypatch.setattr(torch.cuda.StreamContext, "__exit__", disable(lambda *_: inside.zero_()))

    def function(x, stream):
        before = x + inside
        with torch.cuda.stream(stream):
            during = x + inside
        return torch.stack([before, during, x + inside])

    assert compile(function)(torch.zeros(()), torch.Stream("cpu")).tolist() == [0, 1, 0]


def test_block_for_no_stream_keeps_one_graph():
    def function(x):
        with torch.cuda.stream(None):
            return x.sin() + 1

    assert hotpass.compile(function, fullgraph=True)(torch.zeros(())) == 1


def wait_between_graphs(x, stream, event):
    x = x.sin()
    stream.synchronize()
    return x.cos(), event


def compare_streams_and_events(x, stream, event):
    return x + (stream == stream) + (event is None), [event]


def look_up_by_identity(x, stream, event):
    return x + {id(stream): 1, id(event): 2}[id(event)], stream


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="weak references are safe")
@both_entry_points
@pytest.mark.parametrize(
    "use", [wait_between_graphs, compare_streams_and_events, look_up_by_identity]
)
def test_no_weak_reference_to_a_stream_or_an_event_is_left(use, compile, device):
    """One to a CUDA stream or event would dangle once that is freed."""
    compiled, x = compile(use), torch.randn(8, device=device)
    for _ in range(2):
        stream = torch.cuda.Stream() if x.is_cuda else torch.Stream("cpu")
        event = torch.cuda.Event() if x.is_cuda else torch.Event("cpu")
        torch.testing.assert_close(compiled(x, stream, event)[0], use(x, stream, event)[0])
        assert weakref.getweakrefs(stream) + weakref.getweakrefs(event) == []


def fetch_and_wait_for_an_event(x):
    host = (x * 2).to("cpu", non_blocking=True)
    event = torch.cuda.Event()
    event.record()
    event.synchronize()
    return host + 1


def fetch_and_wait_for_the_stream(x):
    host = (x * 2).to("cpu", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    return host + 1


def fetch_into_a_buffer_and_wait_for_the_device(x):
    host = torch.empty(x.shape, pin_memory=True)
    host.copy_(x * 2, non_blocking=True)
    torch.cuda.synchronize()
    return host + 1


def fetch_twice(x):
    y = x * 2
    return y.to("cpu", non_blocking=True), y.to("cpu", non_blocking=True)


@needs_gpu
@both_entry_points
@pytest.mark.parametrize(
    "fetch",
    [
        fetch_and_wait_for_an_event,
        fetch_and_wait_for_the_stream,
        fetch_into_a_buffer_and_wait_for_the_device,
        fetch_twice,
    ],
)
def test_asynchronous_copy_to_the_host(fetch, compile):
    compiled = compile(fetch)
    compiled(torch.zeros(4096, device="cuda"))
    x = torch.randn(4096, device="cuda")
    torch.cuda._sleep(DELAY)
    got = compiled(x)
    torch.cuda.synchronize()
    want = fetch(x)
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want)


def affine(x):
    return x * 2 + 1


def in_a_cuda_block(x, side):
    with torch.cuda.stream(side):
        return x * 2 + 1


def called_in_a_block(x, side):
    with side:
        return affine(x)


def after_a_wait_for_the_stream(x, side):
    torch.cuda.current_stream().wait_stream(side)
    return x * 2 + 1


def after_a_wait_for_an_event(x, side):
    side.record_event().wait()
    x.record_stream(side)
    return x * 2 + 1


def after_a_switch(x, side):
    before = torch.cuda.current_stream()
    torch.cuda.set_stream(side)
    y = x * 2 + 1
    torch.cuda.set_stream(before)
    return y


@needs_gpu
@both_entry_points
@pytest.mark.parametrize(
    "read",
    [
        in_a_cuda_block,
        called_in_a_block,
        after_a_wait_for_the_stream,
        after_a_wait_for_an_event,
        after_a_switch,
    ],
)
def test_value_that_another_stream_has_yet_to_write(read, compile):
    side, x = torch.cuda.Stream(), torch.zeros(4096, device="cuda")
    compiled = compile(lambda x: read(x.view(-1), side))
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
        x.fill_(3)
    result = compiled(x)
    torch.cuda.synchronize()
    assert result.tolist() == [7] * 4096


@pytest.fixture
def one_rank():
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@needs_gpu
def test_weights_on_two_devices_in_a_process_group(one_rank):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(40_000, 64)  # 10 MB, which fills a bucket
            self.head = nn.Linear(64, 1, device="cuda")

        def forward(self, ids):
            return self.head(self.table(ids).cuda()).sum()

    net, ids = hotpass.compile(Net()), torch.randint(40_000, (512,))
    for _ in range(60):
        net.zero_grad()
        net(ids).backward()
        assert all(p.grad is not None for p in net.parameters())


@needs_gpu
def test_input_of_a_collective_is_not_overwritten_before_its_wait(one_rank):
    name, collectives = dist.group.WORLD.group_name, torch.ops._c10d_functional

    @hotpass.compile
    def overlap(x, index):
        y = x.sin()
        pending = collectives.all_gather_into_tensor(y, 1, name)
        changed = y.index_put((index,), torch.full((), 7.0, device=x.device))
        return collectives.wait_tensor(pending), changed

    x, index = torch.randn(4096, device="cuda"), torch.arange(64, device="cuda")
    overlap(x, index)
    source, target = torch.zeros(2, 8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # NCCL falls behind, as for a late rank
        torch.cuda._sleep(DELAY)
        work = dist.all_gather_into_tensor(target, source, async_op=True)
    gathered, _ = overlap(x, index)
    work.wait()
    torch.testing.assert_close(gathered, x.sin())


@needs_gpu
def test_restart_on_another_device_leaves_the_last_one_alone(monkeypatch):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    monkeypatch.setattr(precompile, "_FEWEST_WEIGHTS", 1)
    hotpass.compile(Net(8, 8).cuda())(torch.randn(4, 8, device="cuda"))
    torch._dynamo.reset()
    monkeypatch.setattr(precompile, "build", lambda *args: guesses.append(args))
    guesses, devices, target = [], set(), kernels.target
    monkeypatch.setattr(kernels, "target", lambda device: devices.add(device) or target(device))
    hotpass.compile(Net(8, 8))(torch.randn(4, 8))
    assert (guesses, devices) == ([], {-1})


@needs_gpu
def test_new_tensor_is_pinned_if_asked():
    compiled = hotpass.compile(lambda x: (x + 1, torch.zeros(64, pin_memory=True)))
    assert compiled(torch.ones(4, device="cuda"))[1].is_pinned()


@needs_gpu
def test_checkpoint_of_a_compiled_adam_resumes_on_the_cpu():
    def train(compile):
        weight = nn.Parameter(torch.ones(8, device="cuda"))
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        step = compile(lambda: optimizer.step())
        for _ in range(3):
            weight.grad = torch.ones_like(weight)
            step()
        moved = nn.Parameter(weight.detach().cpu())
        resumed = torch.optim.AdamW([moved], lr=0.1)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        moved.grad = torch.ones_like(moved)
        resumed.step()
        return optimizer.param_groups[0]["capturable"], moved

    torch.testing.assert_close(train(hotpass.compile), train(lambda step: step))
