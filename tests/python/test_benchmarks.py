"""The tools in benchmarks/ that need no timing to be checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

IR = """
func @main(%x: f32[64, 8]{8, 1}@DEVICE) {
  %y: f32[64, 8]{8, 1}@DEVICE = aten.sin.default(%x)
  return (%y)
}
"""


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def test_a_build_generates_the_same_code_as_itself(tmp_path):
    import codegen_diff

    files = [tmp_path / f"gpt2.{target}.ir" for target in ("cpu", "cuda")]
    for file, device in zip(files, ("cpu", "cuda:0"), strict=True):
        file.write_text(IR.replace("DEVICE", device))
    build = codegen_diff.find_build(None, tmp_path)
    generated, complete = codegen_diff.generate(build, files, tmp_path)
    assert complete
    for side in ("before", "after"):
        codegen_diff.write_side(generated, tmp_path / side, ignore_names=True)
    assert codegen_diff.compare(tmp_path, ["gpt2.cpu", "gpt2.cuda"])

    kernel = tmp_path / "after/gpt2.cuda/forward-kernel_000.txt"
    assert "__global__" in kernel.read_text()
    kernel.write_text(kernel.read_text().replace("sin", "cos"))
    assert not codegen_diff.compare(tmp_path, ["gpt2.cpu", "gpt2.cuda"])
    assert "cos" in (tmp_path / "codegen.diff").read_text()


def test_ignoring_names_hides_only_names():
    from codegen_diff import lay_out

    def files(first, second, body="x", ignore_names=True):
        sources = {first: f"void {first}() {{ {body} }}", second: f"void {second}() {{ y }}"}
        code = "".join(f"=== forward: {name}\n{sources[name]}\n" for name in sorted(sources))
        return lay_out(f"{first}()\n{second}()\n", code, ignore_names)

    assert files("a", "b") == files("z", "c")
    assert files("a", "b") != files("z", "c", body="other")
    assert files("a", "b", ignore_names=False) != files("z", "c", ignore_names=False)


@pytest.mark.parametrize("entry", ["gpt3:eager", "gpt2:nobody", "gpt2"])
def test_the_race_refuses_an_unknown_name(entry):
    done = subprocess.run(
        [sys.executable, BENCHMARKS / "race.py", entry], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "unknown" in done.stderr


def test_the_pages_match_the_record():
    import publish
    import tables

    record = publish.load(publish.RECORD)
    pages = [page.read_text(encoding="utf-8") for page in publish.PAGES]
    for page in pages:
        assert publish.fill(page, record) == page, "run benchmarks/publish.py"
    marked = re.findall(r"<!-- from the record: (\S+) -->", "".join(pages))
    assert sorted(marked) == sorted(tables.regions(record))

    speedups = [tables.times(s.speedup) for s in tables.standings(record, on_gpu=True) if s.speedup]
    assert re.findall(r">([\d.]+x)</text>", publish.CHART.read_text(encoding="utf-8")) == speedups


def test_a_new_run_replaces_only_the_rows_that_it_renews():
    from publish import add_run

    def run(*rows, gpu="H100"):
        return {"command": "race.py --record /out/run.json", "gpu": gpu, "rows": list(rows)}

    def row(contestant, **rest):
        return {"workload": "gpt2", "contestant": contestant, **rest}

    peer, on_cpu = row("inductor", step_ms=2.0), run(row("hotpass", step_ms=9.0), gpu=None)
    races = [run(row("hotpass", step_ms=1.0)), run(peer, row("eager", step_ms=3.0)), on_cpu]
    failures = [row(name, error="failed; its log") for name in ("hotpass", "inductor")]
    races = add_run(races, run(*failures, row("eager", step_ms=4.0004, slowest=[])))
    assert [race["rows"] for race in races] == [
        [peer],
        on_cpu["rows"],
        [row("hotpass", error="failed"), row("eager", step_ms=4.0)],
    ]
    assert races[-1]["command"] == "race.py"


def test_no_time_or_rate_is_given_outside_the_record():
    root = BENCHMARKS.parent
    for page in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        text = page.read_text(encoding="utf-8")
        prose = re.sub(r"<!-- from the record.*?<!-- end -->|```.*?```", "", text, flags=re.DOTALL)
        assert not re.findall(r"\d (?:ms|µs|TFLOP/s|[GT]B/s)\b", prose), page.name
