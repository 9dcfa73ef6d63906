"""What surrounds the call of a compiled graph."""

import torch

import hotpass


def test_input_that_a_transform_has_left_wrapped():
    leaked = []
    torch.func.grad(lambda x: leaked.append(x * 2) or x.sum())(torch.ones(3))
    weight = torch.ones(3, requires_grad=True)
    compiled = hotpass.compile(lambda x, w: (x * w).sum())
    for x in (torch.ones(3), leaked[0], leaked[0]):
        compiled(x, weight).backward()
    assert weight.grad.tolist() == [5, 5, 5]
