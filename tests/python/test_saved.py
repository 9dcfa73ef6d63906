"""An input may be overwritten before backward wherever eager allows it."""

import pytest
import torch

import hotpass


def gradients(function, state, overwrite_inside):
    def f(weight, state):
        y = function(weight, state)
        if overwrite_inside:
            state.zero_()
        return y

    def run(callee):
        weight = torch.ones(2, 2, requires_grad=True)
        copy = torch.empty_strided(state.shape, state.stride(), dtype=state.dtype).copy_(state)
        y = callee(weight, copy)
        copy.zero_()
        return torch.autograd.grad(y.sum(), weight)

    return run(hotpass.compile(f)), run(f)


NUMBERS = torch.arange(1.0, 9).view(4, 2)
READERS = {
    "complex view": (lambda w, s: w * (torch.view_as_complex(s).imag[:2] + 1), NUMBERS),
    "part of a complex input": (lambda w, s: w * (s.real + 1), NUMBERS[0].cfloat()),
    "strided view": (lambda w, s: w * (s.as_strided((2,), (3,)) + 1), NUMBERS),
    "clone": (lambda w, s: s.clone() @ w, NUMBERS),
    "clone of a slice": (lambda w, s: s[1:].clone() @ w, NUMBERS[::2]),
}


@pytest.mark.parametrize("overwrite_inside", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_backward_sees_the_old_value(name, overwrite_inside):
    torch.testing.assert_close(*gradients(*READERS[name], overwrite_inside))


def test_copy_keeps_the_strides_that_a_product_counts_on():
    torch.testing.assert_close(*gradients(lambda w, s: (s * 1) @ w, NUMBERS[::2], True))
