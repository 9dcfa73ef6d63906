import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from frontend import assert_same_step, graphs, twins
from torch import nn

import hotpass
from hotpass.moe import MLP

aten = torch.ops.aten
calls = []


@hotpass.executor(aten.gelu, when=lambda x, approximate="none": x.shape[0] % 2 == 0)
def even_gelu(x, approximate="none"):
    calls.append(approximate)
    return F.gelu(x, approximate=approximate)


@pytest.fixture(autouse=True)
def no_calls():
    calls.clear()


def taken(compiled):
    shares = json.loads(hotpass.explain(compiled).to_json())["executors"]
    return {name: " ".join(share["operators"]) for name, share in shares.items()}


def layers(device):
    def layer():
        return nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"))

    return nn.Sequential(layer(), layer(), layer()).to(device)


def test_kernel_takes_the_calls_that_meet_its_condition(device):
    eager, net = twins(layers(device), executors=[even_gelu])
    for rows, expected in [(4, 3), (5, 0), (6, 3), (7, 0)]:
        calls.clear()
        assert_same_step(net, eager, torch.randn(rows, 8, device=device))
        assert calls == ["tanh"] * expected
    assert graphs() == 2
    assert taken(net)["even_gelu"] == "aten.gelu.default"
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        calls.clear()
        twin(torch.randn(4, 8, device=device))
        assert len(calls) == 3


def test_backend_takes_executors_and_no_stale_trace():
    x = torch.randn(4)
    for executors, expected in [([], 0), ([even_gelu], 1), ([], 0)]:
        calls.clear()
        options = {"executors": executors}
        function = torch.compile(lambda x: F.gelu(x) + 1, backend="hotpass", options=options)
        torch.testing.assert_close(function(x), F.gelu(x) + 1)
        assert len(calls) == expected


def test_kernel_after_a_built_in_gets_what_that_refuses():
    @hotpass.executor(aten.nextafter)
    def nudge(x, towards):
        calls.append(x.dtype)
        return torch.nextafter(x, towards)

    def function(x):
        return x.nextafter(-x), x.bfloat16().nextafter(-x.bfloat16())

    x = torch.randn(2, 3)
    torch.testing.assert_close(
        hotpass.compile(function, executors=["fusion", nudge])(x), function(x)
    )
    assert calls == [torch.bfloat16]


@pytest.mark.parametrize("off", ["attention", "matmul", "fusion"])
def test_built_in_left_out_before_aten_is_off(off, device):
    class Attention(nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).tanh().unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    operators = {"attention": "attention", "matmul": "addmm", "fusion": "tanh"}
    others = [name for name in operators if name != off]
    eager, net = twins(Attention(4, 48).to(device), executors=[*others, "aten"])
    assert_same_step(net, eager, torch.randn(2, 5, 4, device=device))
    found = taken(net)
    for name, operator in operators.items():
        assert operator in found["aten" if name == off else name]
    assert operators[off] not in found.get(off, "")


def test_written_attention_is_found_only_while_its_executors_are_on():
    def function(q, k, v):
        return (q @ k.transpose(-1, -2) / 4).softmax(-1) @ v

    inputs = [torch.randn(2, 2, 32, 16) for _ in range(3)]
    for executors, is_found in [
        ([], True),
        (["matmul", "fusion", "aten"], False),
        (["attention", "aten"], False),
    ]:
        compiled = hotpass.compile(function, executors=executors)
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
        assert ("attention" in taken(compiled)) == is_found


def test_operators_of_our_own_keep_their_rules():
    eager, layer = twins(MLP(8, 16, num_experts=4, top_k=2), executors=["aten"])
    assert_same_step(layer, eager, torch.randn(6, 8), *torch.rand(6, 4).topk(2))
    assert "hotpass.grouped_mm" in taken(layer)["matmul"]


def test_result_that_is_an_argument_is_not_written_into():
    keep = hotpass.executor(aten.abs)(lambda x: x)
    x = torch.ones(4)
    function = hotpass.compile(lambda x, i: x.abs().index_fill_(0, i, 5), executors=[keep])
    assert function(x, torch.tensor([1])).tolist() == [1, 5, 1, 1]
    assert x.tolist() == [1, 1, 1, 1]


def test_mistakes_in_an_executor_name_it(monkeypatch):
    monkeypatch.setenv("HOTPASS_STRICT", "0")

    def narrow(x):
        return x.half()

    wrong_type = hotpass.executor(aten.exp)(narrow)
    with pytest.raises(TypeError, match=r"executor narrow gave torch.float16\[3\]"):
        hotpass.compile(lambda x: x.exp(), executors=[wrong_type])(torch.ones(3))
    wrong_condition = hotpass.executor(aten.exp, when=lambda: True)(narrow)
    with pytest.raises(hotpass.CompileError, match="condition of the executor narrow failed"):
        hotpass.compile(lambda x: x.exp(), executors=[wrong_condition])(torch.ones(3))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (F.gelu, "takes an operator like"),
        (aten.linear, "takes it apart"),
        (aten.relu_, "writes in place"),
        (aten.permute, "no tensor of its own"),
    ],
)
def test_operator_that_would_never_arrive_is_refused(operator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hotpass.executor(operator)


@pytest.mark.parametrize(
    ("executors", "message"),
    [
        ("fusion", "must be a list"),
        (["fusoin"], "did you mean 'fusion'"),
        ([F.gelu], "decorate it"),
        (["aten", "fusion"], "no executor can come after it"),
    ],
)
def test_bad_list_is_refused(executors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hotpass.compile(torch.sin, executors=executors)
