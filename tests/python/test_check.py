import inspect
import re

import pytest
import torch
from frontend import assert_same_step, twins
from torch import nn

import hotpass
from hotpass._lowering import core


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_results_pass_and_the_check_leaves_no_trace(dtype):
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.3)).to(dtype)
    plain, checked = twins(net, check=True)
    hotpass.compile(plain)
    x = torch.randn(12, 8, dtype=dtype)
    outputs = []
    for model in (checked, plain):
        torch.manual_seed(1)
        outputs.append([model(x), *model.buffers()])
    torch.testing.assert_close(*outputs)


def test_check_allows_training():
    class Attention(nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    layers = nn.Embedding(9, 4), nn.LayerNorm(4), Attention(4, 48)
    eager, net = twins(nn.Sequential(*layers), check=True)
    for length in (3, 5, 4, 7):
        assert_same_step(net, eager, torch.randint(0, 9, (2, length)))


@pytest.mark.parametrize(("operator", "substitute"), [("exp", "expm1"), ("cos", "atan")])
def test_miscompiled_operator_is_named_with_its_line_and_kernel(monkeypatch, operator, substitute):
    executable = core.Executable

    def miscompile(text, *rest):
        name = f"aten.{operator}.default"
        wrong = rf'aten.{substitute}.default\1 from "{name}"'
        return executable(re.sub(rf"{name}(\(.*?\))", wrong, text), *rest)

    def function(x):
        y = (x * 2).tanh()
        y = y.exp() + y.sin()  # the cosine is in backward
        return (y * y).sum(0)

    monkeypatch.setattr(core, "Executable", miscompile)
    line = inspect.getsourcelines(function)[1] + 2
    message = f"aten.{operator}.default, at .*py:{line}, in the kernel hotpass_"
    with pytest.raises(hotpass.CheckError, match=message):
        hotpass.compile(function, check=True)(torch.randn(5, 3, requires_grad=True))
