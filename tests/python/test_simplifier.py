"""Z3 looks for values at which the index simplifier has changed an expression's meaning."""

import ast
import random
import re

import pytest
import z3

from hotpass import _core

SYMBOLS = {"n": 1, "m": 2}  # each with its least value
EXTENTS = ["2", "3", "4", "8", "12", "16", "n", "m", "4 * n", "n * m", "n + 1"]
EFFORT = 300_000  # in Z3's own units, which do not depend on the machine


def simplify(expression, extents):
    """What the core makes of `expression`, whose variables i0, i1, ... have these extents."""
    sizes = ", ".join(extents)
    text = "".join(f"symbol {name} min {least} hint 24\n" for name, least in SYMBOLS.items())
    text += f"""func @main(%n: int(n), %m: int(m)) {{
        %index: i64[{sizes}]@cpu = index(({expression}))
        %stored: i64[{sizes}]{{{", ".join("1" for _ in extents)}}}@cpu = buffer(%index)
        return (%stored)
    }}"""
    stages = {}
    _core.Compilation(text, _core.Options({-1: _core.Target(False)}), stages.__setitem__)
    return re.search(r"= (?:index|constant)\((.*)\)", stages["decompose"])[1]


def to_z3(text):
    """Z3's division is Euclidean, which is floor division here, because divisors are positive."""

    def term(node):
        match node:
            case ast.Constant(value):
                return z3.IntVal(value)
            case ast.Name(name):
                return z3.Int(name)
            case ast.UnaryOp(ast.USub(), a):
                return -term(a)
            case ast.BinOp(a, operator, b):
                a, b = term(a), term(b)
                results = {ast.Add: a + b, ast.Sub: a - b, ast.Mult: a * b}
                return (results | {ast.FloorDiv: a / b, ast.Mod: a % b})[type(operator)]
            case ast.Call(ast.Name("nonneg"), [a]):
                return z3.If(term(a) >= 0, 1, 0)
            case ast.Call(ast.Name("min" | "max" as name), [a, b]):
                a, b = term(a), term(b)
                return z3.If(a < b, a, b) if name == "min" else z3.If(a < b, b, a)
        raise ValueError(ast.dump(node))

    return term(ast.parse(text, mode="eval").body)


def can_differ(before, after, extents):
    """Z3's verdict, and its counterexample if it has one."""
    solver = z3.SimpleSolver()
    solver.set(rlimit=EFFORT)
    solver.add(*(z3.Int(name) >= least for name, least in SYMBOLS.items()))
    for k, extent in enumerate(extents):
        solver.add(z3.Int(f"i{k}") >= 0, z3.Int(f"i{k}") < to_z3(extent))
    solver.add(to_z3(before) != to_z3(after))
    verdict = solver.check()
    return verdict, solver.model() if verdict == z3.sat else None


def random_expression(rng, extents, depth):
    def part():
        return f"({random_expression(rng, extents, depth - 1)})"

    divisor = f"({rng.choice([*extents, *extents, *EXTENTS[:6]])})"
    if depth == 0:
        flat = f"i0 * ({extents[1]}) + i1"
        return rng.choice(["i0", "i1", "i2", flat, f"({flat}) * ({extents[2]}) + i2", divisor])
    x, k = part(), rng.randint(-5, 9)
    return rng.choice(
        [
            f"{x} // {divisor}",
            f"{x} % {divisor}",
            f"{x} // {divisor} * {divisor} + {x} % {divisor}",
            f"{x} % {divisor} + {divisor} * ({x} // {divisor} % {abs(k) + 2})",
            f"{x} * {divisor} + {part()}",
            f"{x} * {k}",
            f"{x} + {k}",
            f"{x} - {part()}",
            f"min({x}, {part()})",
            f"max({x}, {k})",
            f"nonneg({x} - {part()})",
        ]
    )


def test_z3_refutes_a_rule_that_lacks_its_condition():
    assert can_differ("(i0 * 4 + i1) // 4", "i0", ["n", "4"])[0] == z3.unsat
    assert can_differ("(i0 * 4 + i1) // 4", "i0", ["n", "5"])[0] == z3.sat


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value(seed):
    rng = random.Random(seed)
    count, proved = 60, 0
    for _ in range(count):
        extents = rng.choices(EXTENTS, k=3)
        before = random_expression(rng, extents, rng.randint(2, 4))
        after = simplify(before, extents)
        verdict, values = can_differ(before, after, extents)
        assert verdict != z3.sat, f"{before} became {after} over {extents}; they differ at {values}"
        proved += verdict == z3.unsat
    # Products of unknowns are undecidable in general, so Z3 gives up on a few.
    assert proved >= 0.8 * count
