"""Errors and settings that a fused graph could lose, since no element of a result shows them."""

import pytest
import torch
import torch.nn.functional as F

import hotpass

PARTLY_USED = {
    "slice": lambda table, ids: F.embedding(ids, table)[:2] * 2,
    "select": lambda table, ids: table[ids].exp()[0],
    "second lookup": lambda table, ids: table.index_select(0, ids)[ids[:1]],
    "only its size": lambda table, ids: torch.ones_like(table[ids]) + table[0],
    "loss": lambda table, ids: F.nll_loss(table.t()[:3], ids, reduction="none")[:2].sum(),
}


@pytest.mark.parametrize("name", PARTLY_USED)
def test_bad_index_raises_though_its_element_is_unused(name):
    function, table = PARTLY_USED[name], torch.randn(5, 4, requires_grad=True)
    compiled, ids = hotpass.compile(function), torch.tensor([0, 1, 4])
    torch.testing.assert_close(compiled(table, ids), function(table, ids))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([0, 1, 5]))


def test_unused_quotient_by_zero_raises():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        hotpass.compile(lambda n: (6 // n)[:1] + 1)(torch.tensor([3, 2, 0]))


BEYOND_THE_DTYPE = {
    "low bound": lambda x: x.clamp(-1, 3),
    "high bound": lambda x: x.clamp(1, 300),
    "filling": lambda x: x.masked_fill(x > 2, 259),
    "padding": lambda x: F.pad(x, (1, 1), value=-1),
    "term": lambda x: x + 259,
}


@pytest.mark.parametrize("name", BEYOND_THE_DTYPE)
def test_number_beyond_the_dtype_does_what_this_torch_does(name):
    def outcome(function):
        try:
            return function(torch.arange(6, dtype=torch.uint8)).tolist()
        except RuntimeError:
            return "raises"

    def f(x):
        return BEYOND_THE_DTYPE[name](x) + 1

    assert outcome(hotpass.compile(f)) == outcome(f)


def test_lookups_that_are_read_whole_get_no_second_check(dumped):
    def f(a, b, ids):
        return torch.cat((a[ids].transpose(0, 1).exp(), b[ids].transpose(0, 1)), -1).flatten(1)

    hotpass.compile(f)(torch.randn(5, 4), torch.randn(5, 6), torch.randint(5, (2, 3)))
    assert "gather" in dumped("decompose") and "require" not in dumped("decompose")


@pytest.mark.parametrize(
    "function",
    [lambda x: F.one_hot(x[:0].long(), 0), lambda x: F.interpolate(x, size=(0, 2))],
    ids=["no class", "no pixel"],
)
def test_empty_results_that_eager_refuses(function):
    with pytest.raises(RuntimeError, match=r"at least one class|greater than 0"):
        hotpass.compile(function)(torch.ones(1, 1, 2, 2))


def test_size_that_was_one_may_grow():
    def f(x, y):
        return x[: x.size(0) // 4] + y[3:]

    compiled = hotpass.compile(f, dynamic=True)
    for rows, others in ((5, 4), (5, 9), (9, 4), (8, 5)):
        x, y = torch.randn(rows, 2), torch.randn(others, 2)
        torch.testing.assert_close(compiled(x, y), f(x, y))


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
def test_new_tensors_are_pinned_if_asked():
    def f(x):
        return x + 1, *(torch.zeros(64, pin_memory=True) for _ in range(2))

    assert all(y.is_pinned() for y in hotpass.compile(f)(torch.ones(4, device="cuda"))[1:])


@needs_gpu
def test_asynchronous_copies_to_the_host_are_not_read_early():
    def f(x, host):
        y = x * 2
        host.copy_(y, non_blocking=True)
        return y.to("cpu", non_blocking=True), y.to("cpu", non_blocking=True)

    compiled, host = hotpass.compile(f), torch.zeros(4096, pin_memory=True)
    compiled(torch.zeros(4096, device="cuda"), host)
    x = torch.randn(4096, device="cuda")
    torch.cuda._sleep(100_000_000)
    copies = compiled(x, host)
    torch.cuda.synchronize()
    for copy in (*copies, host):
        torch.testing.assert_close(copy, (x * 2).cpu())


def test_operand_that_a_call_still_holds_is_not_reused(device):
    held = []

    @torch.library.custom_op("argument_checks::start", mutates_args=())
    def start(x: torch.Tensor) -> torch.Tensor:
        held.append(x)
        return x.new_zeros(())

    start.register_fake(lambda x: x.new_empty(()))

    def f(x, index):
        y = x.sin()
        return y.index_put((index,), start(y))

    x = torch.randn(64, device=device)
    hotpass.compile(f)(x, torch.arange(8, device=device))
    torch.testing.assert_close(held[0], x.sin())
