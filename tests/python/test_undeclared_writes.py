"""A custom operator fills a blank tensor that its schema leaves out of those that it writes."""

import pytest
import torch
from frontend import assert_same_function

import hotpass


@torch.library.custom_op("undeclared::sums", mutates_args={"rows"})
def sums(x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> None:
    rows.copy_(x.sum(1))
    columns.copy_(x.sum(0))


def both_sums(x, blank):
    rows, columns = blank(x[0]), blank(x[0])
    sums(x, rows, columns)
    return rows + 2 * columns


@pytest.mark.parametrize(
    "blank", [torch.zeros_like, torch.empty_like, lambda row: row.new_full((4,), 3)]
)
def test_blank_argument_is_read_after_the_call(blank, device):
    def function(x):
        return both_sums(x, blank) * both_sums(x + 1, blank) + torch.zeros_like(x[0])

    assert_same_function(function, torch.randn(4, 4, device=device), fullgraph=True)


def test_blank_argument_becomes_a_gradient(device):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by_row, by_column):
            return x + by_row[:, None] + by_column

        @staticmethod
        def backward(ctx, gradient):
            rows, columns = (torch.zeros(4, device=gradient.device) for _ in range(2))
            sums(gradient, rows, columns)
            return gradient, rows, columns

    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 4), 4, 4)]
    assert_same_function(lambda *args: Shift.apply(*args), *inputs, fullgraph=True)


def test_report_names_the_operator():
    compiled = hotpass.compile(lambda x: both_sums(x, torch.zeros_like))
    compiled(torch.randn(4, 4))
    assert "undeclared.sums" in str(hotpass.explain(compiled))
