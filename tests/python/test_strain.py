"""Long runs, threads, forks and failures."""

import ctypes
import gc
import inspect
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import hotpass
from hotpass import _core


def loss_of(x, weight, ids):
    """Runs generated kernels, a product and a call into ATen, forward and backward."""
    hidden = F.gelu(x @ weight)[ids]
    return hidden.sort(-1)[0].cumsum(-1).softmax(-1).square().sum()


def inputs(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(n, 16, generator=generator).requires_grad_() for n in (rows, 16))
    return x, weight, torch.randint(rows, (7,), generator=generator)


def step(function, x, weight, ids):
    loss = function(x, weight, ids)
    return loss, torch.autograd.grad(loss, (x, weight))


def assert_steps_like_eager(compiled, *args):
    torch.testing.assert_close(step(compiled, *args), step(loss_of, *args))


def pages(column):
    """Column 0 is the address space, and column 1 what is resident."""
    return int(Path("/proc/self/statm").read_text().split()[column]) * os.sysconf("SC_PAGE_SIZE")


class HeapReport(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_in_use():
    """Exact, unlike the resident size, which creeps up in eager too as the heap fragments."""
    report = ctypes.CDLL(None).mallinfo2
    report.restype = HeapReport
    counts = report().counts
    return counts[4] + counts[7]  # in mapped blocks, and in the arenas


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_ten_thousand_steps_leak_nothing():
    compiled = hotpass.compile(loss_of)
    batches = [inputs(rows) for rows in (20, 33, 1100)]

    def after(steps):
        for k in range(steps):
            step(compiled, *batches[0 if k % 2 else 2 if k % 20 == 0 else 1])
        gc.collect()
        return torch.tensor([len(gc.get_objects()), heap_in_use(), pages(1)])

    before = after(500)
    objects, heap, resident = (after(10_000) - before).tolist()
    assert objects < 100
    assert heap < 10_000 * 16  # half of malloc's smallest block a step
    assert resident < 16 * 2**20


def test_threads_share_a_compiled_function():
    compiled = hotpass.compile(loss_of)
    assert_steps_like_eager(compiled, *inputs(20))
    start = threading.Barrier(4)

    def work(seed):
        start.wait()
        for k in range(50):
            assert_steps_like_eager(compiled, *inputs(17 + (seed * 13 + k) % 40, seed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_ctrl_c_reaches_the_core():
    vector = "f32[8]{1}@cpu"
    lines = (f'%x{k + 1}: {vector} = aten.gelu.default(%x{k}, "tanh")' for k in range(50_000))
    text = "\n".join([f"func @main(%x0: {vector}) {{", *lines, "return (%x50000) }"])
    stages = {}  # filled by C code, so that no Python runs that could see the signal
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            _core.Compilation(text, _core.Options({-1: _core.Target(False)}), stages.__setitem__)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert "share-buffers" not in stages


def standardize(x):
    return (x - x.mean()) / x.std()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("compiled_before_the_fork", [True, False])
def test_forked_loader_workers_run_compiled_code(compiled_before_the_fork):
    compiled = hotpass.compile(standardize)
    samples = list(torch.randn(6, 200, 300))
    if compiled_before_the_fork:
        compiled(samples[0])
    loader = DataLoader(
        samples, batch_size=None, collate_fn=compiled, num_workers=2, multiprocessing_context="fork"
    )
    torch.testing.assert_close(list(loader), [standardize(x) for x in samples])


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch with CUDA")
def test_compiles_for_the_cpu_in_a_fork_that_has_lost_its_gpu(monkeypatch):
    def scale(x):
        return standardize(x) * (2 if torch.cuda.is_available() else 3)

    x = torch.randn(20, 30)
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1)
        patch.setattr(torch.cuda, "_initialized", False)
        patch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
        torch.testing.assert_close(hotpass.compile(scale)(x), standardize(x) * 2)
        assert torch.cuda.is_available()


def test_a_bad_index_names_the_operator_and_the_line_and_the_next_step_works():
    compiled = hotpass.compile(loss_of)
    x, weight, ids = inputs(20)
    lines, first = inspect.getsourcelines(loss_of)
    line = first + next(k for k, text in enumerate(lines) if "[ids]" in text)
    for bad in (20, -21, 2**40):
        with pytest.raises(IndexError, match=rf"aten\.index\.Tensor at .*test_strain\.py:{line}\b"):
            compiled(x, weight, torch.cat([ids[:-1], torch.tensor([bad])]))
        assert_steps_like_eager(compiled, x, weight, ids)


def distances(x):
    return (x[:, None] - x).abs().cumsum(0).cumsum(1).amax(0)


def test_a_failed_allocation_raises_and_a_smaller_step_works():
    compiled = hotpass.compile(distances, dynamic=True)
    small, large = torch.arange(50.0), torch.ones(100_000)  # 40 GB between the two scans
    compiled(small)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (pages(0) + 2**30, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="allocate"):  # as torch words it for a CPU
            compiled(large)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    torch.testing.assert_close(compiled(small), distances(small))
