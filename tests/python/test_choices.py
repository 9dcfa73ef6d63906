"""Choices that are made by timing, and their record."""

import gc
import weakref

import pytest
import torch

import hotpass
from hotpass._runtime import autotune
from hotpass._support import disk_cache


@pytest.fixture(autouse=True)
def no_record(monkeypatch, tmp_path):
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "_known", {})


def stored():
    return sum(entry.kind == "choice" for entry in disk_cache.entries())


def whole_numbers(*sizes, **kinds):
    """Their products are exact in any order of summation."""
    return torch.randint(-2, 3, sizes).to(**kinds)


def test_cpu_products_follow_the_record_unless_they_must_be_deterministic():
    a, b = torch.randn(40, 3000), torch.randn(3000, 40)  # the order of the sums shows in the bits
    product = hotpass.compile(lambda a, b: a @ b)
    product(a, b)
    if not autotune._known:
        pytest.skip("this processor has no kernel of ours")
    ((device, question),) = autotune._known
    assert stored() == 1

    def after_restart(is_ours):
        autotune.remember(device, question, is_ours)
        autotune._known.clear()
        return product(a, b)

    ours, theirs = after_restart(is_ours=True), after_restart(is_ours=False)
    assert torch.equal(theirs, a @ b) and not torch.equal(ours, theirs)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(product(a, b), ours)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_ours", [True, False])
def test_either_cpu_product_takes_every_form(is_ours):
    def f(x, weight, bias, batch):
        y = torch.nn.functional.linear(x, weight, bias)
        return y.T @ y + (weight @ weight.T), batch @ batch.mT, x[:1].expand(30, -1) @ weight.T

    autotune.remember(-1, f"our gemm on {torch.get_num_threads()} threads", is_ours)
    sizes = [(33, 20), (24, 20), (24,), (3, 17, 5)]
    inputs = [whole_numbers(*size, dtype=torch.float32) for size in sizes]
    torch.testing.assert_close(hotpass.compile(f)(*inputs), f(*inputs), rtol=0, atol=0)
    assert len(autotune._known) == 1


def test_step_that_finds_no_record_holds_on_to_no_output():
    a = torch.randn(40, 40, requires_grad=True)
    product = hotpass.compile(lambda a: a @ a)
    product(a)
    if not autotune._known:
        pytest.skip("this processor has no kernel of ours")
    disk_cache.clear()
    autotune._known.clear()
    gc.disable()
    try:
        watcher = weakref.ref(product(a))
        assert watcher() is None and stored() == 1
    finally:
        gc.enable()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_frequent_gpu_product_is_timed_once_and_recorded():
    a, b = (whole_numbers(n, 200, device="cuda", dtype=torch.float16) for n in (328, 1096))
    product = hotpass.compile(lambda a, b: a @ b.T)
    assert torch.equal(product(a, b), a @ b.T) and stored() == 0
    assert all(torch.equal(product(a, b), a @ b.T) for _ in range(220))
    assert stored() == 1
