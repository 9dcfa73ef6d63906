"""What Hotpass traces in place of a library's code is used only where it gives the same result."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from frontend import graphs, twins
from test_layer_guards import trace_only
from test_layer_reuse import batch, stack
from torch import nn
from transformers.integrations import moe

import hotpass
from hotpass._integrations.transformers import experts

# As transformers writes it, with room for an edit.
LOOP = """
def forward(self, x, ids, gates):
    y = torch.zeros_like(x)
    with torch.no_grad():
        mask = F.one_hot(ids, num_classes=self.num_experts).permute(2, 1, 0)
    for expert in torch.greater(mask.sum(dim=(-1, -2)), 0).nonzero():
        expert = expert[0]
        choice, token = torch.where(mask[expert])
        gate, up = F.linear(x[token], self.gate_up_proj[expert]).chunk(2, dim=-1)
        {edit}
        rows = F.linear(self.act_fn(gate) * up, self.down_proj[expert])
        y.index_add_(0, token, rows * gates[token, choice, None])
    return y
"""
EDITS = {
    "gain that starts at one": "up = up * self.gain[expert]",
    "swap": "gate, up = up, gate",
    "clamp that small values miss": "up = up.clamp(max=1000)",
    "capacity": "up = up * (torch.arange(len(up)) < 64)[:, None]",
    "training only": "up = up * 2 if not self.training else up",
    "stopped gradient": "with torch.no_grad(): up = up * 1",
}


def edited_experts(edit="pass", implementation="eager", **members):
    def init(self, config):
        nn.Module.__init__(self)
        self.num_experts, self.act_fn = 4, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.randn(4, 16, 8))
        self.down_proj = nn.Parameter(torch.randn(4, 8, 8))
        self.gain = nn.Parameter(torch.ones(4))

    scope = {"torch": torch, "F": F}
    exec(LOOP.format(edit=edit), scope)
    kind = type("Experts", (nn.Module,), {"__init__": init, "forward": scope["forward"], **members})
    config = hf.Qwen3MoeConfig()
    config._experts_implementation = implementation
    return moe.use_experts_implementation(kind)(config)


@pytest.fixture
def replaced(monkeypatch):
    """A list that gets an entry whenever an experts' forward is replaced."""
    calls, original = [], experts.UserFunctionVariable
    monkeypatch.setattr(experts, "UserFunctionVariable", lambda f: calls.append(f) or original(f))
    return calls


def assert_as_eager(module, compile=lambda f: torch.compile(f, backend=trace_only)):
    gates, ids = torch.randn(10, 4).softmax(-1).topk(2)
    x = torch.randn(10, 8)

    def results(function):
        y = function(x, ids, gates)
        return y, torch.autograd.grad(y.sum(), [*module.parameters()], allow_unused=True)

    got = results(compile(lambda *args: module(*args)))
    torch.testing.assert_close(got, results(module), atol=1e-4, rtol=1e-4)


def test_unedited_copy_of_the_experts_is_replaced(replaced):
    assert_as_eager(edited_experts())
    assert replaced and graphs() == 1


@pytest.mark.parametrize("edit", EDITS)
def test_edited_experts_are_traced_as_written(edit, replaced):
    assert_as_eager(edited_experts(EDITS[edit]))
    assert not replaced


def test_gate_that_the_loop_does_not_use(replaced):
    def clamped(self, rows):
        return moe._default_apply_gate(self, rows).clamp(max=1e6)

    assert_as_eager(edited_experts(_apply_gate=clamped))
    assert not replaced


def test_patched_helper_of_the_interface(replaced, monkeypatch):
    linear = moe._batched_linear
    monkeypatch.setattr(moe, "_batched_linear", lambda *a, **k: linear(*a, **k).clamp(max=1e6))
    assert_as_eager(edited_experts(implementation="batched_mm"))
    assert not replaced


def test_check_uses_no_shortcut(replaced, traced):
    assert_as_eager(
        edited_experts(implementation="batched_mm"), lambda f: hotpass.compile(f, check=True)
    )
    hotpass.compile(stack(depth=3), check=True)(batch())
    assert not replaced and not traced


@pytest.mark.parametrize(
    "ids",
    [
        lambda scores: scores.topk(2).indices.flatten() + 3,
        lambda scores: scores.topk(2, dim=0).indices.flatten(),
        lambda scores: scores.topk(2).indices.add_(3).flatten(),
    ],
    ids=["shifted", "other axis", "written"],
)
def test_counts_of_ids_that_may_exceed_the_length(ids):
    def count(scores):
        return torch.bincount(ids(scores), minlength=4)

    scores = torch.arange(36.0).view(9, 4)
    torch.testing.assert_close(torch.compile(count, backend=trace_only)(scores), count(scores))


def classifier(name):
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}
    config = hf.AutoConfig.for_model(
        name, vocab_size=9, intermediate_size=8, pad_token_id=0, **sizes
    )
    return hf.AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_classifier_compiles_once(name):
    eager, net = twins(classifier(name), torch.compile, backend=trace_only)
    ids, labels = torch.randint(1, 9, (2, 3)), torch.tensor([0, 1])
    for _ in range(2):
        torch.testing.assert_close(net(ids, labels=labels).loss, eager(ids, labels=labels).loss)
    assert graphs() == 1 and net.config.problem_type == eager.config.problem_type


def test_code_before_a_classifier_finds_its_problem_type_unset():
    def loss(net):
        return (2 if net.config.problem_type is None else 1) * net(ids, labels=ids[:, 0]).loss

    net, ids = classifier("bert"), torch.ones(2, 3, dtype=torch.long)
    expected = loss(copy.deepcopy(net))
    torch.testing.assert_close(torch.compile(loss, backend=trace_only)(net), expected)
