"""`hotpass opt`, `hotpass doctor` and `hotpass run`."""

import json
import logging
import os
import random
import re
import subprocess
import sys

import pytest
import torch

from hotpass._commands import doctor, main, opt
from hotpass._support import history

GRAPH = """symbol n min 2 hint 16
func @main(%x: f32[n, 8]{8, 1}@cpu) tangents(%g: f32[n, 8]{8, 1}@cpu) {
  %y: f32[n, 8]{8, 1}@cpu = aten.sin.default(%x) at "modèle.py:12"
  %c: f32[n, 8]{8, 1}@cpu = aten.cos.default(%x) backward
  %d: f32[n, 8]{8, 1}@cpu = aten.mul.Tensor(%g, %c) backward
  return (%y) gradients (%d)
}
"""


@pytest.fixture
def hotpass(capsys):
    """Runs a command, and gives its status, its output and its errors."""
    return lambda *words: (main.main(list(map(str, words))), *capsys.readouterr())


@pytest.fixture
def run_opt(hotpass, tmp_path):
    def run(content, *options):
        path = tmp_path / "graph.ir"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return hotpass("opt", path, *options)

    return run


def test_opt_runs_the_passes_that_it_is_given(run_opt):
    _, untouched, _ = run_opt(GRAPH, "--passes", "")
    status, decomposed, _ = run_opt(GRAPH, "--passes", "decompose,share-buffers")
    assert "= aten.sin.default(" in untouched
    assert status == 0 and "= sin(" in decomposed and "= aten." not in decomposed
    assert run_opt(decomposed, "--passes", "")[1] == decomposed


def test_opt_prints_plans_and_code_for_any_device(run_opt):
    assert re.findall("=== (.*)", run_opt(GRAPH, "--emit", "plan")[1]) == ["forward", "backward"]
    assert re.search(r"define .*@hotpass_sin_\d+", run_opt(GRAPH, "--emit", "code")[1])
    _, code, _ = run_opt(GRAPH.replace("cpu", "cuda:3"), "--emit", "code", "--capability", 61)
    assert "__global__" in code and "=== backward: hotpass_cos_mul" in code


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_opt_reads_files_from_windows(run_opt, encoding):
    assert run_opt(GRAPH.replace("\n", "\r\n").encode(encoding)) == run_opt(GRAPH)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (GRAPH.replace("%c)", "%z)"), [], "graph.ir: line 5: %z is not defined"),
        (GRAPH.replace("%c)", "[" * 10**6), [], "line 5: brackets nest more than"),
        (GRAPH.replace("at ", 'at "a\nb" at ').replace("%c)", "%z)"), [], "line 6: %z is not"),
        (GRAPH.encode("latin-1"), [], "line 3: this is not UTF-8 text"),
        (GRAPH.replace("aten.cos.default", "x" * 10**6), [], "line 4: there is no operator"),
        ("", [], "there is no function"),
        (GRAPH, ["--passes", "fuse"], "there is no pass 'fuse'; the passes are decompose"),
    ],
    ids=["undefined", "deep", "long string", "latin-1", "long name", "empty", "pass"],
)
def test_opt_says_what_is_wrong(run_opt, content, options, message):
    status, output, errors = run_opt(content, *options)
    assert (status, output) == (1, "")
    assert message in errors and len(errors) < 2000


def test_opt_stops_reading_a_huge_file(run_opt, monkeypatch):
    monkeypatch.setattr(opt, "_MOST_BYTES", 1 << 20)
    assert "line 1025: the text is longer than 1 MiB" in run_opt(("#" * 1023 + "\n") * 2000)[2]


def test_opt_survives_damaged_bytes(run_opt):
    statuses = set()
    for seed in range(int(os.environ.get("HOTPASS_FUZZ_SEEDS", 150))):
        dice, data = random.Random(seed), bytearray(GRAPH.encode())
        start = dice.randrange(len(data))
        data[start : start + dice.choice([0, 1, 1, 9])] = dice.randbytes(dice.choice([0, 1, 1, 3]))
        status, _, errors = run_opt(bytes(data), "--emit", "code")
        assert status == 0 or re.fullmatch(r"hotpass: \S+graph.ir: .+\n", errors), seed
        statuses.add(status)
    assert statuses == {0, 1}


def test_doctor_runs_a_kernel_on_each_device(hotpass):
    status, output, _ = hotpass("doctor")
    assert status == 0, output
    assert output.count("gave the right result") == 1 + torch.cuda.device_count()


def test_doctor_gives_a_remedy_for_each_problem(hotpass, monkeypatch, tmp_path):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setattr(doctor, "_driver_version", lambda: (12, 4))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output, errors = hotpass("doctor")
    assert (status, errors) == (1, "hotpass: found 3 problems\n")
    for remedy in ("chmod go-w", "unset TORCHDYNAMO_DISABLE", "build of torch for CUDA 12"):
        assert remedy in output


SCRIPT = """
import sys
import torch
from neighbour import SCALE

@torch.compile(mode="max-autotune")
def scale(x):
    return x.sin() * SCALE

layer = torch.nn.Softplus()
layer.compile()
x = torch.ones(3)
torch.testing.assert_close(scale(x), x.sin() * 3)
assert torch.compile(layer)._orig_mod is layer
assert torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,)).tolist() == [-1, -1, -1]
print(__name__, sys.argv[1:])
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def undo_run(monkeypatch):
    for owner, name in ((torch, "compile"), (sys, "argv"), (history.log, "propagate")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    for name in ("PYTHONPATH", "_HOTPASS_RUN"):
        monkeypatch.setenv(name, os.environ.get(name, ""))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(history, "everything", history.History())
    monkeypatch.setattr(history.log, "handlers", [])


def test_run_sends_an_unchanged_script_to_hotpass(hotpass, tmp_path, capsys):
    (tmp_path / "neighbour.py").write_text("SCALE = 3")
    (tmp_path / "train.py").write_text(SCRIPT)
    report = tmp_path / "report.json"
    with pytest.raises(SystemExit, match="7"):
        hotpass("run", "-v", "--report", report, tmp_path / "train.py", "--", "--report", "-v")
    history.log.setLevel(logging.NOTSET)
    output, errors = capsys.readouterr()
    assert output == "__main__ ['--', '--report', '-v']\n"
    assert "hotpass: Compiled a graph of scale at" in errors
    assert [graph["function"] for graph in json.loads(report.read_text())["graphs"]] == ["scale"]


LAUNCHER = """
import multiprocessing

def train():
    import sitecustomize
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    assert sitecustomize.IS_THE_USERS
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    weight = torch.ones(3, requires_grad=True)
    optimizer, loss = torch.optim.SGD([weight]), torch.compile(lambda x: x.sin().sum())
    for _ in range(3):
        loss(weight).backward()
        optimizer.step()

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=train)
    child.start()
    child.join()
    assert child.exitcode == 0
"""


def test_run_follows_the_script_into_its_processes(tmp_path, monkeypatch):
    (tmp_path / "launch.py").write_text(LAUNCHER)
    (tmp_path / "sitecustomize.py").write_text("IS_THE_USERS = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    words = ["run", "--report", "{rank}.json", "--profile-step", "3", "launch.py"]
    done = subprocess.run(
        [sys.executable, "-m", "hotpass", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "did not" not in done.stderr, done.stderr
    (path,) = tmp_path.glob("*.json")
    report = json.loads(path.read_text())
    assert (path.name, report["graphs"][0]["calls"]) == ("5.json", 3)
    assert report["overlap"]["computing_seconds"] > 0


WITH_HELPERS = """
import concurrent.futures, multiprocessing, torch

@torch.compile
def loss(weight):
    return weight.sin().sum()

if __name__ == "__main__":
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(abs, 1).result()
    loss(torch.ones(3, requires_grad=True)).backward()
"""


def test_idle_worker_leaves_the_report_alone(tmp_path):
    (tmp_path / "train.py").write_text(WITH_HELPERS)
    words = ["run", "--report", "report.json", "train.py"]
    subprocess.run([sys.executable, "-m", "hotpass", *words], cwd=tmp_path, check=True)
    assert len(json.loads((tmp_path / "report.json").read_text())["graphs"]) == 1


FORKS = """
import json, os

if os.fork():
    os.wait()
    assert os.path.isdir(os.path.dirname(json.loads(os.environ["_HOTPASS_RUN"])["mark"]))
"""


def test_forked_child_that_ends_first_leaves_the_job_alone(tmp_path):
    (tmp_path / "fork.py").write_text(FORKS)
    command = [sys.executable, "-m", "hotpass", "run", tmp_path / "fork.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("did not call")) == (0, 1), done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no script missing.py"),
        (["-m", "missing.train"], "there is no module missing.train"),
        (["--report", "missing/report.html", __file__], "cannot write the report"),
        (["--profile-step", "3", __file__], "needs --report"),
    ],
)
def test_run_refuses_before_the_script_starts(hotpass, words, message):
    status, _, errors = hotpass("run", *words)
    assert status == 1 and message in errors


def test_opt_does_not_import_torch():
    program = "import sys, hotpass._commands.main as c\n"
    program += "c.main(['opt', '-']); print('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], input=GRAPH.encode(), capture_output=True, check=True
    )
    assert done.stdout.endswith(b"}\nFalse\n")
