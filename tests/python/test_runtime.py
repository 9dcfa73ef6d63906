"""What passes between torch and a running program."""

import math
import weakref

import pytest
import sympy
import torch
import torch.nn.functional as F
from programs import Maker, assert_as_accurate_as_eager
from torch.utils._sympy.functions import FloatTrueDiv

import hotpass
from hotpass._lowering.importer.expressions import Formula
from hotpass._runtime.executable import Executable


def test_results_and_operands_of_calls_are_freed(device):
    x = torch.randn(100, device=device)
    y = hotpass.compile(lambda t: torch.histc(t, 4) * 2)(x)
    storages = [weakref.ref(t.untyped_storage()) for t in (x, y)]
    del x, y
    assert [storage() for storage in storages] == [None, None]


def test_float_made_of_a_size_is_returned():
    half, _ = hotpass.compile(lambda x: (x.shape[0] / 2, x + 1))(torch.ones(5, 3))
    assert half == 2.5


def test_tangent_whose_size_depends_on_data(device):
    def f(x, lengths):
        return torch.cat([part * k for k, part in enumerate(x.split(lengths.tolist()))])

    assert_as_accurate_as_eager(f, [Maker(device)(7, 2), torch.tensor([3, 4])])


def test_mean_loss_rounds_each_log_probability_once(device):
    """Eager's own rounding errors may cancel in a mean, so they are no yardstick for one."""
    new = Maker(device)
    x, labels = new(40, 8200, dtype=torch.bfloat16), new.integers(8200, 40)
    loss = hotpass.compile(lambda x, y: F.nll_loss(x.log_softmax(1).float(), y))(x, labels)
    torch.testing.assert_close(loss, F.nll_loss(x.double().log_softmax(1).to(x).float(), labels))


def test_gradient_of_a_large_table(device):
    new = Maker(device)
    inputs = [new(40000, 40, dtype=torch.bfloat16), new.integers(40, 4, 9) * 1025]
    assert_as_accurate_as_eager(lambda table, ids: F.embedding(ids, table, padding_idx=0), inputs)


@pytest.mark.parametrize("make", [torch.add, torch.matmul])
def test_output_that_eager_does_not_save_may_be_changed(make):
    def f(a, b):
        y = make(a, b)
        return y, (3 * y).sin().sum()

    a, b = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    y, loss = hotpass.compile(f)(a, b)
    y.add_(1)
    torch.testing.assert_close(torch.autograd.grad(loss, a), torch.autograd.grad(f(a, b)[1], a))


def test_changing_a_large_output_that_is_saved_raises():
    def f(x, weight, labels):
        logits = (x @ weight).view(2, 512, -1)
        return logits, F.cross_entropy(logits.flatten(0, 1), labels)

    weight = torch.randn(4, 4200, requires_grad=True)
    logits, loss = hotpass.compile(f)(torch.randn(1024, 4), weight, torch.zeros(1024).long())
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_unmarked_effect_on_a_tangent_runs_in_backward():
    text = """
    func @main(%x: f32[2]{1}@cpu) tangents(%g: f32[2]{1}@cpu) {
      %y: f32[2]{1}@cpu = aten.neg.default(%x)
      %d: f32[2]{1}@cpu = python.0(%g) effect
      return (%y) gradients (%d)
    }"""
    executable = Executable(text, [torch.neg])
    assert executable.forward([torch.ones(2)])[0].tolist() == [-1, -1]
    assert executable.backward([torch.full((2,), 3.0)])[0].tolist() == [-3, -3]


def test_write_reaches_an_input_whose_strides_are_not_the_expected_ones(device):
    x = torch.arange(6.0, device=device).view(3, 2)
    matrix = f"f32[2, 3]{{3, 1}}@{x.device}"
    text = f"""
    func @main(%x: {matrix}) {{
      %y: {matrix} = aten.neg.default(%x)
      %z: {matrix} = aten.copy_.default(%x, %y, false)
      return ()
    }}"""
    Executable(text, []).forward([x.t()])
    assert x.flatten().tolist() == [0, -1, -2, -3, -4, -5]


def test_division_by_zero_in_a_derivative_keeps_its_sign():
    a, b = sympy.symbols("a b", real=True)
    formula = Formula.of(FloatTrueDiv(a, b) + 1, (a, b), float, in_backward=True)
    assert [formula(6.0, 3.0), formula(2.0, 0.0), formula(-2.0, 0.0)] == [3, math.inf, -math.inf]
    assert math.isnan(formula(0.0, 0.0))


@pytest.mark.parametrize("count", [33, 1100])
def test_many_numbers_are_stacked_without_torch(count, device, dumped):
    values = [-0.0, math.nan, math.inf, *range(3, count)]
    where = torch.empty(0, device=device).device
    arguments = ", ".join(f"%x{k}" for k in range(count))
    parameters = ", ".join(f"%x{k}: f32[]{{}}@{where}" for k in range(count))
    text = f"""func @main({parameters}) {{
      %y: f32[{count}]{{1}}@{where} = aten.stack.default([{arguments}], 0)
      return (%y)
    }}"""
    want = torch.tensor(values, device=device)
    (got,) = Executable(text, []).forward([x.clone() for x in want])
    assert torch.equal(got.view(torch.int32), want.view(torch.int32))
    assert "aten." not in dumped("forward-plan")


def test_views_that_are_just_like_their_base_all_have_its_gradient():
    def f(x):
        y = x * 3
        return y.view(2), y.view(2), y.view(2)

    x = torch.ones(2, requires_grad=True)
    sum(hotpass.compile(f)(x)).sum().backward()
    assert x.grad.tolist() == [9, 9]


def test_unknown_name_in_the_skip_variable_is_refused(monkeypatch):
    monkeypatch.setenv("HOTPASS_SKIP", "replay, reserv")
    with pytest.raises(ValueError, match=r"HOTPASS_SKIP: 'reserv' .* reserve"):
        hotpass.compile(torch.neg)
