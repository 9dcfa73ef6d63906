"""Runs the samples in a page of the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def samples(page, language):
    """Each block of code in that language, with the number of lines before it."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, block.start(1)), block[1]) for block in blocks]


def run_samples(name, **given):
    """The samples of one page share their variables, and start with those that are `given`."""
    found, scope = samples(DOCS / name, "python"), {"__name__": "__main__", **given}
    assert found, f"{name} has no samples"
    for lines_before, code in found:
        exec(compile("\n" * lines_before + code, str(DOCS / name), "exec"), scope)
