"""`hotpass.recurrence` against a float64 loop over the tokens: in eager, and on each kernel."""

from types import SimpleNamespace

import pytest
import torch
from emulation import assert_compiles_for
from frontend import graphs
from recurrences import Problem, assert_matches_steps, long, step_by_step
from test_grouped import programs_for

import hotpass
from hotpass import _core
from hotpass.recurrence import linear_recurrence

BF16 = torch.bfloat16
EVERYTHING = {"key_heads": 2, "heads": 4, "batch": 2, "has_states": True, "is_packed": True}
PROBLEMS = {
    "delta rule": Problem(True, 12, 7, **EVERYTHING),
    "mamba2": Problem(False, 5, 18, **EVERYTHING),
    "strong decay": Problem(True, 16, 16, heads=2, batch=2, decay=20),
}
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compiled(problem):
    return hotpass.compile(problem.function(), fullgraph=True)


@pytest.mark.parametrize("name", PROBLEMS)
def test_eager(name):
    assert_matches_steps(PROBLEMS[name], PROBLEMS[name].function(), 70, torch.float32)


@pytest.mark.parametrize("name", PROBLEMS)
def test_float32_at_any_length(name, device, dumped):
    problem = PROBLEMS[name]

    def marked(documents, *inputs):
        for x in inputs[:5]:
            torch._dynamo.maybe_mark_dynamic(x, 1)
        return function(documents, *inputs)

    function = compiled(problem)
    for length in (75, 2, 32, 33):
        assert_matches_steps(problem, marked, length, torch.float32, device)
    assert graphs() == 1
    assert "template.recurrence_backward" in dumped("backward*plan")


@pytest.mark.parametrize("dtype", [torch.float64, BF16])
def test_other_dtypes(dtype, device):
    problem = PROBLEMS["delta rule"]
    errors = problem.errors(compiled(problem), 40, dtype, device)
    assert max(errors) < (1e-7 if dtype == torch.float64 else 5e-3)  # some inputs are float32


@pytest.mark.parametrize(
    ("problem", "capability", "dtype"),
    [
        (Problem(True, 72, 72, has_states=True, is_packed=True), 90, BF16),
        long(Problem(False, 136, 8, heads=2, batch=2, has_states=True), 86, torch.float16),
        long(Problem(True, 12, 7, heads=2, has_states=True, is_packed=True), 75, torch.float32),
        long(Problem(True, 16, 72, heads=2, batch=2, decay=20), 80, BF16),
        long(Problem(False, 24, 8, heads=6, batch=2, has_states=True, is_packed=True), 90, BF16),
    ],
    ids=["delta rule", "mamba2 with one stage", "no tensor cores", "strong decay", "mamba2"],
)
def test_as_cuda(problem, capability, dtype, emulated_cuda):
    emulated_cuda.target = _core.Target(cuda=True, capability=capability, processors=4)
    assert_matches_steps(problem, compiled(problem), 200, dtype)
    expected = "float32_backward" if dtype == torch.float32 else "gradients"
    assert f"hotpass_recurrence_{expected}" in [source.name for source in emulated_cuda.sources]


@pytest.mark.parametrize(
    ("card", "dtype"),
    [("sm_90", BF16), long("sm_86", torch.float16), long("sm_75", BF16), long("sm_120", BF16)],
)
def test_kernels_compile(card, dtype, texts):
    problem = Problem(True, 128, 128, heads=2, batch=2)
    inputs = [x.requires_grad_() for x in problem.inputs(9, dtype, "cpu")[0]]
    compiled(problem)(None, *inputs)
    programs = programs_for(int(card[3:]), texts[0])
    sources = {name: text for program in programs for name, text in program.sources().items()}
    kernels = [name for name in sources if name.startswith("hotpass_recurrence_")]
    assert len(kernels) == (2 if card == "sm_75" else 4)
    for name in kernels:
        source = SimpleNamespace(name=name, text=sources[name], is_template=True)
        assert_compiles_for(source, card)


@on_gpu
@pytest.mark.parametrize(
    ("problem", "dtype"),
    [
        (Problem(True, 128, 128, **EVERYTHING), BF16),
        (Problem(True, 128, 128, heads=2, decay=20), BF16),
        (Problem(True, 96, 192, heads=2, decay=0.001), torch.float16),
        (Problem(False, 128, 64, heads=24, has_states=True, is_packed=True), BF16),
        (Problem(False, 256, 80, **EVERYTHING), BF16),
        (Problem(True, 144, 136, **EVERYTHING), torch.float32),
    ],
    ids=str,
)
def test_published_widths_on_a_gpu(problem, dtype):
    assert_matches_steps(problem, compiled(problem), 333, dtype, "cuda")


def test_only_the_final_state_is_used():
    def final_state(recurrence, *inputs):
        return recurrence(*inputs, delta_rule=True)[1].square().sum()

    inputs = [x.requires_grad_() for x in Problem(True, 4, 6).inputs(9, torch.float32, "cpu")[0]]
    got = torch.autograd.grad(hotpass.compile(final_state)(linear_recurrence, *inputs), inputs[1:])
    torch.testing.assert_close(
        got, torch.autograd.grad(final_state(step_by_step, *inputs), inputs[1:])
    )


def test_second_derivative():
    def penalty_gradients(function):
        (out,) = function(None, *inputs)
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    problem = Problem(True, 4, 6)
    inputs = [x.requires_grad_() for x in problem.inputs(9, torch.float32, "cpu")[0]]
    torch.testing.assert_close(
        penalty_gradients(compiled(problem)),
        penalty_gradients(problem.function(step_by_step)),
        rtol=1e-4,
        atol=1e-4,
    )


def test_no_tokens_leave_the_state_as_it_was():
    problem = Problem(True, 4, 6, has_states=True)
    inputs = [x.requires_grad_() for x in problem.inputs(0, torch.float32, "cpu")[0]]
    for function in (problem.function(), compiled(problem)):
        out, final = function(None, *inputs)
        assert out.shape == (1, 0, 1, 6)
        assert torch.equal(final, inputs[-1])
        assert torch.equal(torch.autograd.grad(final, inputs[-1], final)[0], final)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[0], "q and v must be"),
        (1, lambda x: x[..., 1:], "k must have shape"),
        (2, lambda x: x[:, :, 1:], "must divide"),
        (3, lambda x: x.long(), "log_decay must hold floats"),
        (4, lambda x: x[:, 1:], "beta must have shape"),
        (5, lambda x: x.mT, "initial_state must have shape"),
    ],
)
def test_bad_argument_is_an_error(position, change, message):
    problem = PROBLEMS["mamba2"]
    inputs, documents = problem.inputs(3, torch.float32, "cpu")
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        problem.function()(documents, *inputs)
