"""Facts about sizes that torch knows only by a guard, or does not check while it traces."""

import pytest
import torch
from frontend import assert_same_function
from programs import Maker, assert_as_accurate_as_eager

import hotpass


@pytest.mark.parametrize(
    "part",
    [lambda x: x[::4], lambda x: x.chunk(2)[1], lambda x: x[: int(x.size(0) * 0.5)]],
    ids=["step", "chunk", "float"],
)
def test_formula_of_sizes_that_comes_to_one_broadcasts(part):
    def f(x):
        return part(x) * x + part(x).expand_as(x)

    compiled = hotpass.compile(f)
    for rows in (3, 2):
        assert_as_accurate_as_eager(f, [Maker("cpu")(rows, 5)], compiled)


def assign(y, index, values):
    y[index] = values
    return y


WRITES = {
    "index_put": assign,
    "mask": lambda y, index, values: assign(y[:5], values > 0, 1.0),
    "index_copy": lambda y, index, values: y.index_copy(0, index, values),
    "put": lambda y, index, values: y.put(index, values),
    "slice_scatter": lambda y, index, values: y.slice_scatter(values, 0, 1),
    "select_scatter": lambda y, index, values: y[:5].expand(2, -1).select_scatter(values, 0, 0),
    "diagonal_scatter": lambda y, index, values: y[:5].expand(5, -1).diagonal_scatter(values),
}


@pytest.mark.parametrize("counts", [(5, 2), (2, 5)])
@pytest.mark.parametrize("name", WRITES)
def test_too_few_values_raise_at_any_call(name, counts):
    compiled = hotpass.compile(WRITES[name])
    for count in counts:
        given = [torch.arange(5), torch.arange(1.0, count + 1)]
        if count == 5:
            assert torch.equal(
                compiled(torch.zeros(6), *given), WRITES[name](torch.zeros(6), *given)
            )
        else:
            with pytest.raises((RuntimeError, IndexError)):
                compiled(torch.zeros(6), *given)


def test_values_that_a_mask_picks_are_broadcast_or_refused():
    compiled = hotpass.compile(lambda x, mask: assign(torch.zeros(4), torch.arange(3), x[mask]))
    x = torch.tensor([10.0, 20, 30])
    assert compiled(x, x == 20).tolist() == [20, 20, 20, 0]
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(x, x < 0)


def test_position_past_the_end_raises():
    table, moving = torch.arange(4.0), hotpass.compile(lambda x, t: x[t] * 2)
    assert [moving(table, t) for t in (2, 3)] == [4, 6]
    with pytest.raises(IndexError):
        moving(table, 4)
    fixed = hotpass.compile(lambda x: x[3] * 2)
    assert fixed(table) == 6
    with pytest.raises(IndexError):
        fixed(table[:3])


def test_piece_whose_size_comes_from_data_has_a_gradient():
    x = torch.randn(6, requires_grad=True)
    assert_same_function(lambda x, counts: x.split(counts.tolist())[1] * 2, x, torch.tensor([4, 2]))
