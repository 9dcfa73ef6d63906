"""Runs each program in cases/ eagerly and compiled, and compares what it returns."""

import functools
import inspect

import pytest
import torch
from cases import aliasing, arithmetic, habits, indexing, python, silent, state, tracing, training
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import hotpass

# (rtol, atol). Integer and bool tensors must be equal.
TOLERANCE = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 2e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (2e-2, 1e-2),
}
ENTRY_POINTS = {
    "compile": hotpass.compile,
    "backend": functools.partial(torch.compile, backend="hotpass"),
}


@pytest.fixture(scope="module", autouse=True)
def no_process_group_is_left():
    yield
    if silent._mesh.cache_info().currsize:
        silent._mesh.cache_clear()
        _clear_sharding_prop_cache()  # which would hand this mesh to the tensors of an equal one
        torch.distributed.destroy_process_group()


def each_program(*modules):
    programs = [
        value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isfunction(value) and not name.startswith("_")
    ]
    return pytest.mark.parametrize("program", programs)


def assert_same(got, want, path="result"):
    if isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        rtol, atol = TOLERANCE.get(want.dtype, (0, 0))
        torch.testing.assert_close(
            got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{path}: {text}"
        )
    elif isinstance(want, dict) and isinstance(got, dict):
        assert got.keys() == want.keys(), path
        for key in want:
            assert_same(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, list | tuple) and isinstance(got, list | tuple):
        assert len(got) == len(want), path
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(want, float) and isinstance(got, float):
        assert_same(torch.tensor(got), torch.tensor(want), path)
    else:
        assert type(got) is type(want), path
        assert got == want, path


def assert_matches_eager(program, compile, device):
    if device == "cuda" and program.__name__.startswith("invalid_"):
        pytest.skip("eager trips a device assert, which leaves CUDA unusable")
    torch.manual_seed(0)
    want = program(lambda function, **settings: function, device)
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    assert_same(program(compile, device), want)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"], "nothing was compiled"


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@each_program(aliasing, arithmetic, indexing, training)
def test_case(program, entry_point, device):
    assert_matches_eager(program, ENTRY_POINTS[entry_point], device)


@each_program(habits)
def test_habit(program, device):
    assert_matches_eager(program, hotpass.compile, device)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@each_program(python)
def test_python_semantics(program, entry_point, device):
    assert_matches_eager(program, ENTRY_POINTS[entry_point], device)


@each_program(state)
def test_python_state(program):
    assert_matches_eager(program, hotpass.compile, "cpu")


# These pass their limit of recompiles, or hold code that has to run eagerly.
PARTLY_EAGER = (
    "recomputation_past_the_recompile_limit_keeps_its_dropout",
    "write_through_as_strided_reaches_the_flat_buffer",
)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@each_program(silent)
def test_no_silent_difference(program, entry_point, device, monkeypatch):
    if program.__name__ in PARTLY_EAGER:
        monkeypatch.delenv("HOTPASS_STRICT")
    assert_matches_eager(program, ENTRY_POINTS[entry_point], device)


@each_program(tracing)
def test_tracing(program, device):
    assert_matches_eager(program, hotpass.compile, device)
