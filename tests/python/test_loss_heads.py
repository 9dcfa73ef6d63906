"""The head and the loss: how many GEMMs they take, what they hold, and that they follow eager."""

import re

import pytest
import torch
import torch.nn.functional as F
from programs import BF16, Maker, assert_as_accurate_as_eager

import hotpass
from hotpass._lowering import core

CLASSES = 8201


def flat_cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None]).squeeze(2)


def plain(logits, labels):
    return flat_cross_entropy(logits.float(), labels)


def shifted_and_smoothed(logits, labels):
    return flat_cross_entropy(logits[:, :-1], labels[:, 1:], label_smoothing=0.1)


def capped_then_shifted(logits, labels):
    capped = 30 * (logits / 30).tanh()
    return flat_cross_entropy(capped[:, 3:, :-9].float(), labels[:, :-3].clamp(max=99))


def z_loss_and_accuracy(logits, labels):
    logits = logits.float()
    loss = plain(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()
    return loss, (logits.argmax(-1) == labels).sum()


def classes_in_the_middle(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


def two_parts_of_the_batch(logits, labels):
    return plain(logits[:2], labels[:2]) - 0.3 * log_probabilities(logits[2:], labels[2:]).mean()


def perplexity(logits, labels):
    return (plain(logits, labels) / 8).exp()


def clipped_ratio_and_entropy(logits, labels):
    logits = logits[:, :-1].float() / 0.7
    ratio = (log_probabilities(logits, labels[:, 1:]) + 9).exp()
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    terms = torch.min(ratio, ratio.clamp(0.8, 1.2)) + 0.01 * entropy
    mask = labels[:, 1:] >= 0
    return ((terms * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def sum_over_everything(logits, labels):
    return plain(logits, labels) + logits.float().square().mean()


def preferences(logits, labels):
    totals = (log_probabilities(logits[:, :-1].float(), labels[:, 1:]) + 9).sum(-1)
    return -F.logsigmoid(0.1 * (totals[::2] - totals[1::2])).mean()


def for_each_row(logits, labels):
    return flat_cross_entropy(logits.float(), labels, reduction="none")


class ClipsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def backward_is_not_linear(logits, labels):
    return plain(ClipsGradient.apply(logits), labels)


def with_head(loss):
    return lambda x, weight, bias, labels: loss(F.linear(x, weight, bias), labels)


def head_inputs(device, dtype=torch.float32, counted=0.7, length=None):
    """Large enough for the rewrites on that device."""
    batch, width = (128, 1024) if device == "cuda" else (16, 16)
    length = length or (64 if device == "cuda" else 128 // dtype.itemsize)
    new = Maker(device)
    labels = new.integers(CLASSES, batch, length)
    labels[torch.rand(labels.shape, device=device) >= counted] = -100
    weight, bias = (
        torch.nn.Parameter(new(*s, dtype=dtype) / width) for s in ((CLASSES, width), (CLASSES,))
    )
    return [new(batch, length, width, dtype=dtype), weight, bias, labels]


@pytest.fixture
def cost(monkeypatch, dumped):
    """Of the one graph: its GEMMs for each chunk in each direction, and its peak in logits."""
    executables, make = [], core.Executable
    monkeypatch.setattr(
        core, "Executable", lambda *a: executables.append(make(*a)) or executables[-1]
    )

    def measure(x, labels):
        (executable,) = executables
        plan, index = executable.memory(), x.get_device()
        held = plan.peak(index, {}) - plan.input_bytes(index, {})
        halves = ["forward", "backward"][: 1 + executable.trains]
        gemms = [len(re.findall(r"= matmul\(", dumped(f"{half}-plan"))) for half in halves]
        return gemms, held / (labels.numel() * CLASSES * x.element_size())

    return measure


def chunks(device):
    return 4 if device == "cuda" else 8


def assert_chunked(measured, device, forward, backward=None):
    gemms, peak = measured
    assert gemms == [n * chunks(device) for n in (forward, backward) if n is not None]
    assert peak < (1.3 if device == "cuda" else 0.4)  # Eager holds at least 2.


@pytest.mark.parametrize(
    ("loss", "dtype", "gemms"),
    [
        (plain, torch.float32, (3, 0)),
        (shifted_and_smoothed, BF16, (3, 0)),
        (capped_then_shifted, torch.float32, (3, 0)),
        (z_loss_and_accuracy, torch.float32, (3, 0)),
        (classes_in_the_middle, torch.float32, (3, 0)),
        (two_parts_of_the_batch, torch.float32, (3, 0)),
        (perplexity, torch.float32, (3, 0)),
        (clipped_ratio_and_entropy, torch.float32, (3, 0)),
        (sum_over_everything, torch.float32, (3, 0)),
        (preferences, torch.float32, (1, 3)),
        (for_each_row, torch.float32, (1, 3)),
        (backward_is_not_linear, torch.float32, (1, 3)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_logits_that_stay_inside_are_never_whole(loss, dtype, gemms, device, cost):
    function = with_head(loss)
    compiled = hotpass.compile(function)
    x, _, _, labels = inputs = head_inputs(device, dtype)
    assert_as_accurate_as_eager(function, inputs, compiled)
    assert_as_accurate_as_eager(function, head_inputs(device, dtype, 0.5, length=7), compiled)
    assert_chunked(cost(x, labels), device, *gemms)


def test_frozen_head_takes_two_gemms(device, cost):
    x, weight, bias, labels = inputs = head_inputs(device)
    weight.requires_grad = bias.requires_grad = False
    assert_as_accurate_as_eager(with_head(plain), inputs)
    gemms, peak = cost(x, labels)
    assert gemms == [16, 0]
    assert peak < 0.7


def test_evaluation_takes_one_gemm(device, cost):
    x, _, _, labels = inputs = head_inputs(device)
    with torch.no_grad():
        assert_as_accurate_as_eager(with_head(shifted_and_smoothed), inputs)
    gemms, peak = cost(x, labels)
    assert gemms == [8]
    assert peak < 0.4


def test_tied_weight_learned_temperature_and_a_second_backward(device, cost):
    def f(weight, temperature, labels):
        x = F.embedding(labels.roll(1, 1).clamp(min=0), weight).tanh()
        return plain(x @ weight.T * temperature, labels)

    x, weight, _, labels = head_inputs(device)
    inputs = [weight, torch.nn.Parameter(torch.tensor(3.0, device=device)), labels]
    compiled = hotpass.compile(f)
    assert_as_accurate_as_eager(f, inputs, compiled)
    loss = compiled(*inputs)
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(2 * loss, weight)[0], 2 * first)
    assert_chunked(cost(x, labels), device, 3, 0)


def test_student_and_teacher_are_chunked_together(device, cost):
    def f(x, weight, other, teacher):
        target = F.linear(other, teacher).log_softmax(-1)
        ours = F.linear(x, weight).log_softmax(-1)
        return F.kl_div(ours, target, reduction="batchmean", log_target=True)

    x, weight, _, labels = head_inputs(device)
    other, teacher, _, _ = head_inputs(device)
    assert_as_accurate_as_eager(f, [x, weight, other.detach(), teacher.requires_grad_(False)])
    gemms, peak = cost(x, labels)
    assert gemms == [4 * chunks(device), 0]
    assert peak < (1.5 if device == "cuda" else 0.6)


@pytest.mark.parametrize(("factor", "scale"), [(1e-5, 2.0**24), (1e7, 2.0**-16)])
def test_float16_gradients_survive_whatever_the_loss_scale(factor, scale, device, cost):
    """Without the scale, which forward does not know, they would all underflow or overflow."""

    def f(x, weight, bias, labels):
        return factor * plain(F.linear(x, weight, bias), labels)

    def scaled(function):
        return lambda *inputs: function(*inputs) * scale

    x, _, _, labels = inputs = head_inputs(device, torch.float16)
    assert_as_accurate_as_eager(scaled(f), inputs, scaled(hotpass.compile(f)))
    assert cost(x, labels)[0] == [3 * chunks(device), 0]


@pytest.mark.parametrize("loss", [plain, shifted_and_smoothed])
def test_ignored_rows_are_not_multiplied_in_forward(loss, device, dumped):
    function = with_head(loss)
    compiled = hotpass.compile(function)
    for counted, length in ((0.15, 72 if device == "cuda" else 24), (1, 9), (0.01, 21)):
        inputs = head_inputs(device, counted=counted, length=length)
        assert_as_accurate_as_eager(function, inputs, compiled)
    assert re.search(r"\[[^\n]*ignored[^\n]* = matmul", dumped("forward-plan"))


def test_ignored_rows_that_are_nan_or_all_there_is(device):
    function = with_head(plain)
    compiled = hotpass.compile(function)
    x, weight, bias, labels = inputs = head_inputs(device, counted=0.15)

    def compare():
        got, want = (
            (loss, *torch.autograd.grad(loss, (x, weight, bias)))
            for loss in (compiled(*inputs), function(*inputs))
        )
        torch.testing.assert_close(got, want, equal_nan=True)

    labels.fill_(-100)
    compare()
    labels[:, :8] = 5
    x.detach()[:, 9:18] = torch.nan
    compare()


def test_label_out_of_range_raises():
    inputs = head_inputs("cpu")
    inputs[3][5, 5] = CLASSES
    with pytest.raises(IndexError):
        hotpass.compile(with_head(plain))(*inputs)
