"""Each pass, from IR text to IR text.

tests/ir has a folder for each pass. In a file there, the input comes before the line `# becomes`,
and what the pass must print comes after it. A file without that line must come through unchanged.
With HOTPASS_UPDATE_TESTS=1, the expected halves are rewritten instead of compared.
"""

import os
from pathlib import Path

import pytest

from hotpass import _core

CASES = sorted((Path(__file__).parents[1] / "ir").glob("*/*.ir"))
SEPARATOR = "\n# becomes\n\n"


def run(text, passes):
    targets = {-1: _core.Target(False, vector_bytes=32), 0: _core.Target(True, 90, 132)}
    return _core.run_passes(text, _core.Options(targets, verify=True, float8=True), passes)


@pytest.mark.parametrize("case", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_pass(case):
    before, changes, expected = case.read_text().partition(SEPARATOR)
    name = case.parent.name
    after = run(before, [] if name == "inline-calls" else [name])  # which always runs first
    if changes and os.environ.get("HOTPASS_UPDATE_TESTS"):
        case.write_text(before + SEPARATOR + after)
    else:
        assert after == (expected if changes else run(before, []))
