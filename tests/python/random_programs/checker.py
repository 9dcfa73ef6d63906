"""Compares a compiled program with eager, and shrinks one that differs."""

import functools
import itertools
import re
from dataclasses import replace

import torch
import torch._dynamo

import hotpass

through_aot = functools.partial(torch.compile, backend="aot_eager")


def difference(program, compile=hotpass.compile):
    """How the compiled program first differs from eager, or None."""
    torch._dynamo.reset()
    expected = [program.run(program.function(), sizes) for sizes in program.runs]
    compiled = compile(program.function(), dynamic=program.dynamic, fullgraph=True)
    for sizes, want in zip(program.runs, expected, strict=True):
        try:
            _compare(program, program.run(compiled, sizes), want)
        except Exception as error:
            if _is_documented_refusal(error):
                return None
            return f"{type(error).__name__} at {sizes}: {error}"
    return None


def _is_documented_refusal(error):
    """Outside strict mode such a graph runs eagerly (docs/limits.md)."""
    return isinstance(error, hotpass.CompileError) and "as_strided may reach outside" in str(error)


def fault(program):
    """Like `difference`, but leaves out what torch's own tracing already gets wrong."""
    found = difference(program)
    return found if found and not difference(program, through_aot) else None


def _compare(program, got, want):
    exact = {i.name for i in program.inputs} | {s.name for s in program.statements if s.exact}
    has_halves = "float16" in program.source() or any(
        i.dtype.is_floating_point and i.dtype.itemsize == 2 for i in program.inputs
    )
    for name, wanted in want.items():
        actual = got[name]
        if wanted is None or actual is None:
            assert wanted is actual, f"{name} is None {'in eager' if wanted is None else 'here'}"
            continue
        is_gradient = name.endswith(".grad")
        tolerance = 0 if name in exact else 3e-2 if is_gradient and has_halves else 2e-4
        scale = max(wanted.detach().abs().max().item(), 1) if tolerance and wanted.numel() else 1
        torch.testing.assert_close(
            actual, wanted, rtol=0, atol=tolerance * scale, msg=lambda text, n=name: f"{n}: {text}"
        )
        assert _steps(actual) == _steps(wanted), f"{name} has strides {actual.stride()}"
    for a, b in itertools.combinations([n for n in want if want[n] is not None], 2):
        assert _distance(got[a], got[b]) == _distance(want[a], want[b]), f"aliasing of {a} and {b}"


def _steps(tensor):
    """The strides that matter."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def _distance(a, b):
    """How far apart two tensors start, if they share memory."""
    shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return a.data_ptr() - b.data_ptr() if shared and a.numel() and b.numel() else None


def shrink(program, fails=fault):
    """A program that still fails, and from which no single part can be taken."""
    position, tried = 0, 0
    while tried < len(candidates := list(_simpler(program))):
        candidate = candidates[position % len(candidates)]
        if _runs(candidate) and fails(candidate):
            program, tried = candidate, 0
        else:
            position, tried = position + 1, tried + 1
    return program


def _runs(program):
    try:
        for sizes in program.runs:
            program.run(program.function(), sizes)
    except Exception:
        return False
    return True


def _names(code):
    return re.findall(r"\b(?:[vx]\d+|ids)\b", code)


def _without_dead_code(program):
    live, kept = set(program.outputs), []
    for statement in reversed(program.statements):
        if statement.name in live or "_(" in statement.code:
            live.update(_names(statement.code))
            kept.insert(0, statement)
    inputs = tuple(i for i in program.inputs if i.name in live)
    return replace(program, inputs=inputs, statements=tuple(kept))


def _bypassing(program, gone, stand_in):
    def rename(text):
        return re.sub(rf"\b{gone.name}\b", stand_in, text)

    return replace(
        program,
        statements=tuple(replace(s, code=rename(s.code)) for s in program.statements if s != gone),
        outputs=tuple(dict.fromkeys(map(rename, program.outputs))),
        used=frozenset(map(rename, program.used)),
    )


def _simpler(program):
    if program.dynamic is not False:
        for sizes in program.runs:
            yield replace(program, runs=(sizes,), dynamic=False)
    if len(program.runs) > 1:
        for sizes in program.runs:
            yield replace(program, runs=(sizes,))
    if len(program.outputs) > 1:
        half = len(program.outputs) // 2
        parts = [program.outputs[:half], program.outputs[half:]] if half > 1 else []
        parts += [tuple(o for o in program.outputs if o != gone) for gone in program.outputs]
        for part in parts:
            yield _without_dead_code(replace(program, outputs=part))
    for statement in reversed(program.statements):
        for name in dict.fromkeys(_names(statement.code)):
            yield _without_dead_code(_bypassing(program, statement, name))
    for spec in program.inputs:
        for plain in dict.fromkeys(
            [replace(spec, layout="dense"), replace(spec, requires_grad=False)]
        ):
            if plain != spec:
                inputs = tuple(plain if i == spec else i for i in program.inputs)
                yield replace(program, inputs=inputs)
