"""Grows a program one statement at a time, keeping those that eager accepts."""

import random
import re
import warnings
from dataclasses import replace

import torch

from . import operations
from .program import Input, Program, Statement

DTYPES = [torch.float32] * 6 + [torch.int64] * 2
DTYPES += [torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.uint8, torch.bool]
FAMILIES = [
    (operations.POINTWISE, 4),
    (operations.REDUCTIONS, 4),
    (operations.VIEWS, 6),
    (operations.ASSEMBLY, 4),
    (operations.INDEXING, 2),
    (operations.JUMPS, 3),
    (operations.MUTATIONS, 4),
    (operations.SMOOTH, 2),
]
FIXED_SIZES = [1, 2, 3, 4, 4, 6, 8, 8, 16, 17]
NAMED_SIZES = [2, 3, 4, 5, 6, 7, 8, 12, 15, 16, 31, 32, 33, 65]
LONG_SIZES = [499, 1024, 4099]  # long enough for several tasks and for split reductions
MOST_ELEMENTS = 300_000


def generate(seed, statements=14):
    rng = random.Random(seed)
    program = _start(rng)
    values = _evaluate(program)
    for _ in range(20 * statements):
        statement = _propose(rng, program, values)
        if statement is None:
            continue
        longer = replace(program, statements=(*program.statements, statement))
        if (result := _evaluate(longer)) is not None:
            program, values = longer, result
        if len(program.statements) == statements:
            break
    read = set(re.findall(r"\bv\d+", " ".join(s.code for s in program.statements)))
    outputs = [s.name for s in program.statements if s.name not in read or rng.random() < 0.15]
    used = frozenset(name for name in outputs if rng.random() < 0.75)
    return replace(program, outputs=tuple(outputs), used=used)


def _start(rng):
    shape = [rng.choice(["n", "m", *rng.sample(FIXED_SIZES, 2)]) for _ in range(rng.randint(1, 4))]
    while sum(isinstance(size, str) for size in shape) > 2:
        shape[rng.randrange(len(shape))] = 2
    trains = rng.random() < 0.6
    usual = rng.choice(DTYPES[:11])
    inputs = []
    for k in range(rng.randint(2, 4)):
        own = shape
        if k and rng.random() < 0.4:
            own = [1 if rng.random() < 0.3 else size for size in shape[rng.randint(0, 2) :]]
        dtype = usual if rng.random() < 0.75 else rng.choice(DTYPES)
        layout = rng.choice(["dense"] * 4 + ["reversed", "strided", "offset"])
        requires_grad = trains and dtype.is_floating_point and rng.random() < 0.7
        inputs.append(Input(f"x{k}", tuple(own), dtype, layout, requires_grad))
    inputs.append(Input("ids", (rng.choice([1, 3, "m"]),), torch.int64))
    dynamic = rng.choice([False, False, False, None, True])
    runs = [{name: rng.choice(NAMED_SIZES) for name in "nm"} for _ in range(3)]
    if rng.random() < 0.25:
        runs[rng.randrange(3)]["n"] = rng.choice([0, 1, *LONG_SIZES * 2])
    runs = runs[: 1 if dynamic is False else 3]
    program = Program(tuple(inputs), (), (), frozenset(), tuple(runs), dynamic)
    return program if _evaluate(program) is not None else _start(rng)


def _evaluate(program):
    """The values of the first run, or None if the program is not a fair test."""
    if any(_elements(i, sizes) > MOST_ELEMENTS for i in program.inputs for sizes in program.runs):
        return None
    names = tuple(s.name for s in program.statements)
    everything = replace(program, outputs=names, used=frozenset(names))
    function = everything.function()
    inexact = {s.name for s in program.statements if not s.exact}
    for sizes in reversed(program.runs):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                values = everything.run(function, sizes)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, Warning):
            return None
        values = {name: value for name, value in values.items() if not name.endswith(".grad")}
        if not all(_is_tame(value, name not in inexact) for name, value in values.items()):
            return None
    return values


def _elements(spec, sizes):
    return torch.Size(sizes.get(size, size) for size in spec.shape).numel()


def _is_tame(value, exact):
    if value.numel() > MOST_ELEMENTS or value.dim() > 5:
        return False
    if not exact and value.dtype not in (torch.float32, torch.float64):
        return False
    if not value.dtype.is_floating_point or not value.numel():
        return True
    scaled = value.detach().double() * 16
    limit = 2**10 if value.dtype.itemsize == 2 else 2**18
    return bool(scaled.abs().max() < limit) and (not exact or torch.equal(scaled, scaled.round()))


def _broadcast(a, b):
    return all(p == q or 1 in (p, q) for p, q in zip(a.shape[::-1], b.shape[::-1], strict=False))


def _propose(rng, program, values):
    family = rng.choices(*zip(*FAMILIES, strict=True))[0]
    template = rng.choice(family)
    inexact = {s.name for s in program.statements if not s.exact}
    needs_exact = family in (operations.JUMPS, operations.MUTATIONS) or "{dtype}" in template
    names = [n for n in values if n != "ids" and not (needs_exact and n in inexact)]
    x = rng.choice(names[-3:] if rng.random() < 0.5 else names)
    partners = [n for n in names if _broadcast(values[n], values[x]) or rng.random() < 0.1]
    y, z = rng.choice(partners), rng.choice(partners)
    rank = max(values[x].dim(), 1)
    d = rng.randrange(rank)
    if family is operations.MUTATIONS and not _may_write(values[x], values[y], template):
        return None
    code = template.format(
        x=x,
        y=y,
        z=z,
        d=d,
        e=rng.randrange(rank),
        k=rng.randint(1, 3),
        j=rng.randint(-2, 2),
        order=rng.sample(range(rank), rank),
        axes=rng.sample(range(rank), rng.randint(1, rank)),
        keep=rng.random() < 0.5,
        dtype=rng.choice(DTYPES[5:]),
        index=f"(ids % {x}.shape[{d}])",
        distinct=f"((torch.arange({x}.shape[{d}]) + ids[0]) % {x}.shape[{d}])",
    )
    exact = family is not operations.SMOOTH and inexact.isdisjoint(re.findall(r"\bv\d+", code))
    return Statement(f"v{len(program.statements)}", code, exact)


def _may_write(target, source, template):
    """Eager's result is not defined where the target overlaps itself or the source."""
    if _overlaps_itself(target) or ("{y}.copy_" in template and _overlaps_itself(source)):
        return False
    shared = target.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return not (shared and "{y}" in template)


def _overlaps_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
