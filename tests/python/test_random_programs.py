"""A seeded slice of the random programs, and programs of the kinds that are easy to get wrong."""

import pytest
import torch
from random_programs.checker import difference, fault, shrink
from random_programs.generator import generate
from random_programs.program import Input, Program, Statement


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    program = generate(seed)
    assert not fault(program), f"{difference(small := shrink(program))}\n{small}"


@pytest.mark.parametrize("seed", [100, 101])
def test_random_program_as_cuda(seed, emulated_cuda):
    assert not fault(generate(seed, statements=6))
    assert emulated_cuda.sources


def test_a_seed_gives_one_program():
    assert generate(7) == generate(7) != generate(8)


def written(*lines, outputs="", dtype=torch.float32, shape=(6, 10), trains=False):
    """A program over x0, x1, x2 and ids, whose lines are named v0, v1 and so on."""
    inputs = [Input(f"x{k}", shape, dtype, requires_grad=trains and k == 2) for k in range(3)]
    names = tuple(outputs.split()) or (f"v{len(lines) - 1}",)
    return Program(
        inputs=(*inputs, Input("ids", (3,), torch.int64)),
        statements=tuple(Statement(f"v{k}", line, exact=True) for k, line in enumerate(lines)),
        outputs=names,
        used=frozenset(names),
        runs=({},),
        dynamic=False,
    )


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x, y: y + 1, "not equal"),
        (lambda x, y: y.double(), "dtype"),
        (lambda x, y: y.mT.contiguous().mT, "strides"),
        (lambda x, y: x, "aliasing"),
        (lambda x, y: (x.zero_(), y)[1], "x0"),
    ],
)
def test_the_checker_notices(spoil, complaint):
    def compile(function, **settings):
        return lambda *inputs: [spoil(inputs[0], *function(*inputs))]

    assert complaint in difference(written("x0.clone()"), compile)


def test_shrinking_keeps_only_what_matters():
    program = written("x0 + x1", "v0.flip(0)", "v1 * x2", "x1.cumsum(0)", outputs="v2 v3")
    small = shrink(program, lambda candidate: "flip" in candidate.source())
    assert [statement.code for statement in small.statements] == ["x0.flip(0)"]
    assert len(small.inputs) == len(small.outputs) == 1


SHUFFLE = "v{}.mT.reshape(6, 10)"
HARD = {
    "inputs_swapped": written("x0.clone()", "x0.copy_(x1)", "x1.copy_(v0)", "x2 + 1"),
    "inputs_rotated": written("x0.clone()", "x0.copy_(x1)", "x1.copy_(x2)", "x2.copy_(v0)"),
    "inputs_swapped_and_scattered": written(
        "x0.clone()", "x0.copy_(x1)", "x1.copy_(v0)", "x0.index_add(0, ids % 6, x2[:3])"
    ),
    "input_shifted_into_another": written("x0.copy_(x1)", "x1.index_add_(0, ids % 6, x2[:3])"),
    "bool_stored_as_half": written("(x0 > 0).bfloat16()"),
    "half_through_bool": written("x0.bool().half()", dtype=torch.float16),
    "half_through_the_other_half": written("(x0 + 300).bfloat16().half()", dtype=torch.float16),
    "bits_of_a_clone": written("x0.clone().view(torch.int32)"),
    "bits_of_a_clone_of_a_written_input": written(
        "x0.clone().view(torch.int32)", "x0.add_(1)", outputs="v0"
    ),
    "twins": written("x0 + 1", "x0 + 1", "torch.zeros(3)", "torch.zeros(3)", outputs="v0 v1 v2 v3"),
    "bits_of_twins": written(
        "(x0 + 1).view(torch.int32)", "(x0 + 1).view(torch.int32)", outputs="v0 v1"
    ),
    "bits_beside_their_base": written("x0 + 1", "v0.view(torch.int32)", outputs="v0 v1"),
    "detached_beside_a_view": written(
        "x2 * 2", "v0.unsqueeze(0)", "v0.detach()", outputs="v1 v2", trains=True
    ),
    "detached_beside_itself": written("x2 * 2", "v0.detach()", outputs="v0 v1", trains=True),
    "zeroed_through_a_transpose": written("(x0 + 1).mT", "v0.zero_()"),
    "saved_input_is_written": written("x0.clone() * x2", "x0.add_(1)", outputs="v0", trains=True),
    "many_shuffles": written("x0", *map(SHUFFLE.format, range(40))),
    "many_shuffles_with_arithmetic": written("x0", *map(f"-{SHUFFLE}".format, range(40))),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_program(name):
    assert difference(HARD[name]) is None
