"""Code of the user's own that has to compile in one graph."""

import logging.handlers
import math
import runpy
from pathlib import Path

import pytest
import torch
from frontend import assert_same_function, graphs, through_backend
from programs import results_and_gradients
from torch.nn.attention import flex_attention as flex

import hotpass

logger = logging.getLogger(__name__)


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def test_item_and_boolean_mask():
    def function(x, keep):
        return x[keep].sum(0) * keep.sum().item() + x.detach().max().item()

    for count in (3, 0, 5):
        assert_same_function(function, leaf(5, 4), torch.arange(5) < count, fullgraph=True)
    assert graphs() == 1


def test_derivative_that_branches_on_a_count_breaks_the_graph_instead_of_failing():
    @torch.library.custom_op("test_user_code::damped", mutates_args=())
    def damped(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    damped.register_fake(torch.empty_like)
    damped.register_autograd(lambda ctx, gradient: gradient / (2 if len(gradient) > 2 else 1))
    for count in (2, 4):
        assert_same_function(lambda x, keep: damped(x[keep]), leaf(5, 4), torch.arange(5) < count)


def test_assertion_about_data_is_checked():
    @hotpass.compile(fullgraph=True)
    def function(x, y):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] == y.shape[0])
        return chosen + y

    assert function(torch.tensor([1.0, -1.0, 2.0]), torch.ones(2)).tolist() == [2, 3]
    with pytest.raises(RuntimeError):
        function(torch.tensor([1.0, -1.0, -2.0]), torch.ones(2))


def test_arithmetic_on_sizes():
    def function(x):
        n = x.shape[0]
        kept = x[: int(n * 0.7)].sum() + x[n % 3 :].sum() + x[: math.ceil(n / 4)].sum()
        return kept / math.sqrt(n) + n**2 - max(n - 9, 2)

    for size in (10, 13, 22):
        assert_same_function(function, leaf(size), fullgraph=True)


def test_split_by_sizes_in_a_tensor():
    def function(x, sizes):
        return torch.cat([part * i for i, part in enumerate(x.split(sizes.tolist()))])

    for sizes in ([3, 4], [7, 0]):
        assert_same_function(function, leaf(7, 2), torch.tensor(sizes), fullgraph=True)


def test_row_chosen_by_a_number_in_a_tensor():
    def function(x, row):
        return x[row.item()] * 2

    for row in (2, -1):
        assert_same_function(function, torch.randn(5, 3), torch.tensor(row), fullgraph=True)


def test_numbers_computed_from_sizes_are_returned():
    function = hotpass.compile(lambda x: (len(x) > 4, len(x) * 2, len(x) / 2, (x + 1).sum()))
    results = [function(torch.ones(n)) for n in (3, 5)]
    assert results == [(False, 6, 1.5, 6), (True, 10, 2.5, 10)]
    assert [type(number) for number in results[0][:3]] == [bool, int, float]


def test_cond():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    for sign in (1, -1):
        x = torch.full((3, 2), 0.5 * sign, requires_grad=True)
        assert_same_function(function, x, fullgraph=True)


def test_while_loop():
    def function(x):
        carried = (torch.zeros((), dtype=torch.int64), x + 1)
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 1.5), carried)[1] - 1

    assert_same_function(function, torch.randn(3, 2), fullgraph=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compile", [hotpass.compile, through_backend])
def test_flex_attention_and_its_gradients(compile, device, monkeypatch):
    # Torch refuses a backward on the CPU, only because Inductor has no kernel for it.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    causal = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, 8, 8, device)

    def function(q, k, v, slopes):
        def score_mod(score, b, h, i, j):
            return score - slopes[h] * (i - j)

        return flex.flex_attention(q * 2, k, v, score_mod, causal, enable_gqa=True) + 1

    def written_out(q, k, v, slopes):
        at = torch.arange(8, device=device)
        scores = q * 2 @ k.mT / 4 - slopes[:, None, None] * (at[:, None] - at)
        return scores.masked_fill(at[:, None] < at, -math.inf).softmax(-1) @ v + 1

    inputs = [leaf(2, heads, 8, 16, device=device) for heads in (2, 1, 1)]
    inputs.append(leaf(2, device=device))
    torch.testing.assert_close(
        results_and_gradients(compile(function, fullgraph=True), inputs),
        results_and_gradients(written_out, inputs),
    )


def test_nested_compile_region():
    region = torch.compiler.nested_compile_region(lambda x: x.sin() * x)
    assert_same_function(lambda x: region(region(x)), leaf(3, 2), fullgraph=True)


def test_operator_with_its_own_backward():
    @torch.library.custom_op("test_user_code::cube", mutates_args=())
    def cube(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
        return x**3 * factor

    cube.register_fake(lambda x, factor=2.0: torch.empty_like(x))
    cube.register_autograd(lambda ctx, gradient: (gradient * 7, None))
    assert_same_function(lambda x: cube(x + 1).sin(), leaf(3, 2), fullgraph=True)


def test_mutating_operator_writes_in_place_into_a_view_at_any_offset():
    addresses = []

    @torch.library.custom_op("test_user_code::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        addresses.append(x.data_ptr())
        x.add_(1)

    function = hotpass.compile(lambda rows: bump(rows[1, ::2]), fullgraph=True, dynamic=False)
    table, expected = torch.zeros(6, 4), torch.zeros(6, 4)
    for start in (1, 3):
        function(table[start : start + 2])
        expected[start + 1, ::2] += 1
    torch.testing.assert_close(table, expected)
    assert addresses == [table[2].data_ptr(), table[4].data_ptr()]


def test_operator_with_a_side_effect_runs_in_order():
    seen = []

    @torch.library.custom_op("test_user_code::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x.sum().item())

    note.register_fake(lambda x: None)
    note.register_effect(torch._library.effects.EffectType.ORDERED)

    def function(x):
        note(x.detach() * 2)
        note(x.detach())
        return x * 3

    x = torch.ones(2, requires_grad=True)
    hotpass.compile(function, fullgraph=True)(x).sum().backward()
    assert (seen, x.grad.tolist()) == ([4, 2], [3, 3])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="Triton needs a GPU")
def test_autotuned_triton_kernel_in_an_autograd_function():
    triton = pytest.importorskip("triton")
    global tl  # Triton looks names up in the kernel's globals
    tl = triton.language

    @triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=["count"])
    @triton.jit
    def triple(source, target, count, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(source + index, mask=index < count).to(DTYPE)
        tl.store(target + index, value * 3, mask=index < count)

    def launch(x):
        x, out, count = x.contiguous(), x.new_empty(x.shape), x.numel()
        triple[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count, tl.float32)
        return out

    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x))
        backward = staticmethod(lambda ctx, gradient: launch(gradient))

    def function(x):
        return Triple.apply(x.sin()) + 1

    for rows in (5, 40):
        assert_same_function(function, leaf(rows, 7, device="cuda"), fullgraph=True)


@pytest.fixture
def messages():
    handler = logging.handlers.BufferingHandler(capacity=10)
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)


def test_logging_keeps_one_graph_and_shows_values_as_they_were(capsys, messages):
    def report(x):
        print("sum", x.sum(), end="!")
        logger.warning("values %s", x)

    def function(x):
        y = x + 1
        report(y)
        return y.mul_(10)

    compiled = hotpass.compile(function, fullgraph=True)
    assert [compiled(torch.full((2,), n)).tolist() for n in (0, 1)] == [[10, 10], [20, 20]]
    assert capsys.readouterr().out == "sum tensor(2)!sum tensor(4)!"
    assert messages() == ["values tensor([1, 1])", "values tensor([2, 2])"]


def test_logger_keeps_one_graph_through_the_backend(messages):
    def function(x):
        logger.warning("once a step")
        return x + 1

    assert through_backend(function, fullgraph=True)(torch.ones(2)).tolist() == [2, 2]
    assert messages() == ["once a step"]


def test_cramming_example_follows_eager(monkeypatch, capsys):
    script = Path(__file__).parents[2] / "examples" / "cramming_bert.py"
    small = ["--steps=20", "--depth=3", "--width=32", "--batch=4", "--length=32"]

    def losses(*flags):
        monkeypatch.setattr("sys.argv", [script.name, *small, *flags])
        runpy.run_path(str(script), run_name="__main__")
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    compiled = losses()
    assert compiled == pytest.approx(losses("--eager"), abs=0.01)
    assert compiled[-1] < compiled[0]
    assert graphs() == 1


def test_layer_drop_breaks_the_graph_only_at_a_rate_above_zero():
    def f(x, rate):
        for _ in range(3):
            if torch.rand([]) < rate:
                continue
            x = x * 2
        return x

    x = torch.ones(2)
    assert hotpass.compile(f, fullgraph=True)(x, 0.0).tolist() == [8, 8]
    compiled = hotpass.compile(f)
    assert [compiled(x, rate)[0] for rate in (0.0, 1.0, 0.0)] == [8, 1, 8]


def test_draw_that_is_changed_or_kept_is_compared_as_in_eager():
    def changed(x):
        draw = torch.rand([])
        draw.view(1).sub_(2)
        return x + 1 if draw < 0 else x

    assert hotpass.compile(changed)(torch.zeros(())) == 1
    kept = hotpass.compile(lambda: torch.rand([]) < 0.0)()
    assert (kept.dtype, kept.item()) == (torch.bool, False)


def test_check_of_a_tensor_stays_in_the_graph():
    def f(x, marks):
        torch._check_tensor_all(marks.sum() == 2)
        return x * 2

    compiled, x = hotpass.compile(f, fullgraph=True), torch.ones(3, requires_grad=True)
    assert compiled(x, torch.tensor([1, 1, 0])).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="test_user_code"):
        compiled(x, torch.tensor([1, 1, 1]))
