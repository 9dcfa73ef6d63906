"""`scan` and `while_loop` run in the core, against Python loops in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from frontend import graphs
from test_scans import assert_like_float64, python_calls, recurrence, step_by_step  # noqa: F401
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import hotpass


def scan_in_python(step, carry, xs, dim=0, reverse=False):
    rows = []
    for x in xs.flip(dim).unbind(dim) if reverse else xs.unbind(dim):
        carry, row = step(carry, x)
        rows.append(row)
    return carry, torch.stack(rows[::-1] if reverse else rows)


def while_in_python(condition, body, carried):
    while condition(*carried):
        carried = body(*carried)
    return carried


def cell(scan, xs, weight):
    def step(carry, x):
        hidden = torch.tanh(carry[0] @ weight + x)
        return (hidden, carry[1] + hidden.sum(-1)), hidden * 2

    start = xs[0] / 2
    return scan(step, (start, start.sum(-1)), xs.sin(), reverse=True)


def test_scan_of_any_length_is_one_program(device, python_calls, texts):  # noqa: F811
    compiled = hotpass.compile(lambda *inputs: cell(scan, *inputs), fullgraph=True)
    weight = torch.randn(8, 8, device=device) / 4
    for length, batch in (5, 3), (70, 2), (2, 6):
        inputs = [torch.randn(length, batch, 8, device=device), weight]
        assert_like_float64(compiled, lambda *inputs: cell(scan_in_python, *inputs), inputs)
    assert graphs() == 1
    assert texts[0].count("runtime.loop") == 2
    assert not [name for name in python_calls if name.startswith(("python.", "aten."))]


def test_nested_scans_along_an_inner_axis(device):
    def function(scan, xs):
        def outer(carry, x):
            carry, rows = scan(lambda c, e: ((c + e).cos(), c * e), carry, x, dim=1)
            return carry, rows.sum(0)

        return scan(outer, xs[:, 0, 0].clone(), xs, dim=2)[0]

    compiled = hotpass.compile(lambda xs: function(scan, xs), fullgraph=True, dynamic=False)
    inputs = [torch.randn(3, 4, 5, device=device)]
    assert_like_float64(compiled, lambda xs: function(scan_in_python, xs), inputs)


def test_scans_inside_a_checkpoint(device):
    def function(scan, associative, xs, weight):
        def region(xs):
            return recurrence(associative, xs, cell(scan, xs, weight)[1], 0)

        return checkpoint(region, xs, use_reentrant=False)

    # Torch 2.11 cannot differentiate `scan` there.
    loop = scan if torch.__version__ >= "2.16" else scan_in_python
    compiled = hotpass.compile(partial(function, loop, associative_scan), dynamic=False)
    inputs = [torch.randn(5, 3, 8, device=device), torch.randn(8, 8, device=device) / 4]
    assert_like_float64(compiled, partial(function, scan_in_python, step_by_step), inputs)


def grow(while_loop, x, weight):
    def body(count, x):
        return count + 1, x * 1.25 + (x @ weight).sin() / 16

    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda count, x: x.abs().sum() < 200, body, (count, x))


def test_while_loop(device, python_calls):  # noqa: F811
    compiled = hotpass.compile(lambda *inputs: grow(torch.while_loop, *inputs), fullgraph=True)
    for batch in 3, 20:
        inputs = [torch.randn(batch, 8, device=device), torch.randn(8, 8, device=device)]
        assert_like_float64(compiled, lambda *inputs: grow(while_in_python, *inputs), inputs)
    assert graphs() == 1
    assert not [name for name in python_calls if name.startswith(("python.", "aten."))]


@pytest.mark.parametrize("trains", [False, True])
def test_no_iteration_gives_a_copy(trains, device):
    x = torch.full((4, 8), 10.0, device=device, requires_grad=trains)
    weight = torch.ones(8, 8, device=device)
    count, result = hotpass.compile(grow, fullgraph=True)(torch.while_loop, x, weight)
    assert count == 0
    assert torch.equal(result, x)
    assert result.data_ptr() != x.data_ptr()


def test_a_carried_integer(device, python_calls):  # noqa: F811
    def function(while_loop, x):
        rows = x.size(0)
        return while_loop(lambda i, y: i < rows, lambda i, y: (i + 2, y * 0.5 + i), (0, x))

    compiled = hotpass.compile(function, fullgraph=True)
    for length in 3, 8:
        x = torch.randn(length, 4, device=device)
        torch.testing.assert_close(compiled(torch.while_loop, x), function(while_in_python, x))
    assert not [name for name in python_calls if name.startswith("python.")]


def test_each_iteration_draws_anew(device):
    def function(xs):
        return scan(lambda c, x: (c + 1, F.dropout(x * c, 0.5)), torch.ones_like(xs[0]), xs)[1]

    xs = torch.ones(3, 256, device=device, requires_grad=True)
    rows = hotpass.compile(function, fullgraph=True)(xs)
    rows.sum().backward()
    assert not torch.equal(rows[0] == 0, rows[1] == 0)
    assert torch.equal(xs.grad, rows)


def test_a_failure_in_the_body_is_raised():
    def function(table, ids):
        return scan(lambda c, i: (c + table[i], c.clone()), table[:2].clone(), ids)[0]

    with pytest.raises(IndexError):
        hotpass.compile(function, fullgraph=True)(torch.ones(4), torch.tensor([[1, 2], [0, 9]]))
