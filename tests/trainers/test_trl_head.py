"""TRL's chunked head joins the graph, and still never holds the logits whole."""

import pytest
import torch
from trl.kernels import chunked_logprob
from trl.kernels.chunked_logprob import OPTIONAL_OUTPUTS, ChunkedLogProbFunction

import hotpass


def head(hidden, weight, bias, labels, *settings):
    mask = labels != -100
    return ChunkedLogProbFunction.apply(hidden[mask], weight, bias, labels[mask], *settings)


def results(function, labels, vocabulary, *settings):
    torch.manual_seed(0)
    shapes = [(*labels.shape, 16), (vocabulary, 16), (vocabulary,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = function(*inputs, labels, *settings)
    terms = [(x * torch.randn_like(x)).sum() for x in outputs if x is not None and x.requires_grad]
    return outputs, torch.autograd.grad(sum(terms), inputs)


def labels_like(*shape):
    return torch.randint(50, shape).masked_fill(torch.rand(shape) < 0.3, -100)


@pytest.mark.parametrize(
    "settings",
    [(1.0, 32), (0.7, 32, 5.0, 0.5, OPTIONAL_OUTPUTS, None, None, 60), (1.0, 32, None, 1.0, ())],
)
def test_gives_trls_results_in_one_graph(settings):
    compiled = hotpass.compile(head, fullgraph=True)
    for labels in (labels_like(3, 7), labels_like(2, 9), torch.full((2, 5), -100)):
        got, want = (results(f, labels, 70, *settings) for f in (compiled, head))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_logits_are_computed_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTPASS_DUMP", str(tmp_path))
    labels = labels_like(2, 9)
    got, want = (results(f, labels, 4096, 1.0, 1024) for f in (hotpass.compile(head), head))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    (plan,) = tmp_path.glob("*/forward-plan.txt")
    assert plan.read_text().count("= matmul(") == 8


def test_edited_head_is_the_one_that_runs(monkeypatch):
    compiled, labels = hotpass.compile(head), labels_like(3, 7)
    results(compiled, labels, 70, 1.0, 32)
    monkeypatch.delenv("HOTPASS_STRICT")
    monkeypatch.setattr(chunked_logprob, "_torch_transform", lambda z, *settings: z / 2)
    got, want = (results(f, labels, 70, 1.0, 32)[0] for f in (compiled, head))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
