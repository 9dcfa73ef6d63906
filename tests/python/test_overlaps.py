"""A graph that writes into an input follows eager wherever its inputs lie in a shared buffer."""

import random

import pytest
import torch

import hotpass

CUTS = {
    "dense": lambda buffer, start: buffer[start : start + 8].view(2, 2, 2),
    "gaps": lambda buffer, start: buffer[start : start + 16 : 2].view(2, 2, 2),
    "permuted": lambda buffer, start: buffer[start : start + 8].view(2, 2, 2).permute(2, 0, 1),
    "without a base": lambda buffer, start: buffer[start : start + 8].view(2, 2, 2).detach(),
}


def assert_follows_eager(cut, calls):
    """Each call is the length of the buffer, and where three inputs start in it."""

    def results(compile):
        torch.manual_seed(0)
        inputs = []  # From a closure, so that their sizes and offsets are fixed in the trace.

        @compile
        def write():
            a, b, c = inputs
            a.add_(1)
            return b * 2 + c

        for length, starts in calls:
            buffer = torch.randn(length)
            inputs[:] = [cut(buffer, start) for start in starts]
            yield write(), buffer

    torch.testing.assert_close(list(results(hotpass.compile)), list(results(lambda f: f)))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("first", [(0, 4, 20), (40, 0, 4), (0, 20, 40)])
def test_any_input_may_move_and_the_buffer_may_grow(cut, first):
    choices = random.Random(0)
    calls = [(64, first), (72, first)]
    for _ in range(12):
        starts = list(first)
        starts[choices.randrange(3)] = choices.randrange(48)
        calls.append((64, starts))
    assert_follows_eager(CUTS[cut], calls)


@pytest.mark.parametrize(("size", "step"), [(3, 2), (2, 3)], ids=["overlapping", "with gaps"])
def test_write_into_windows_of_a_view_runs_eagerly_with_a_warning(size, step, monkeypatch):
    def write(x):
        y = x * 2
        y[1:].unfold(0, size, step).fill_(-1)
        return y

    monkeypatch.setenv("HOTPASS_STRICT", "0")
    monkeypatch.setattr("hotpass._support.errors._warned", set())
    x = torch.arange(1.0, 11.0)
    with pytest.warns(hotpass.FallbackWarning):
        assert torch.equal(hotpass.compile(write)(x), write(x))


def test_write_through_as_strided_past_its_argument(monkeypatch):
    def halve(first, length):
        return first.as_strided((length,), (1,)).mul_(0.5).sum()

    flat = torch.ones(12)
    hotpass.compile(halve, dynamic=False)(flat[2:6], 3)
    monkeypatch.delenv("HOTPASS_STRICT")
    with pytest.warns(hotpass.FallbackWarning, match="as_strided"):
        hotpass.compile(halve, dynamic=False)(flat[2:6], 9)
    assert flat.tolist() == [1] * 2 + [0.25] * 3 + [0.5] * 6 + [1]


def test_strided_view_of_an_input_that_is_only_read():
    def f(x):
        return x.as_strided((2,), (1,)) + 1

    x = torch.randn(4, 6)[1:, ::2].detach()
    torch.testing.assert_close(hotpass.compile(f)(x), f(x))


def test_filled_copy_of_overlapping_windows_has_eagers_strides():
    def f(x, rows):
        return x.unfold(1, 2, 1).index_fill(1, rows, 2)

    inputs = torch.randn(2, 8, 16), torch.tensor([0, 3])
    torch.testing.assert_close(hotpass.compile(f)(*inputs), f(*inputs), check_stride=True)
