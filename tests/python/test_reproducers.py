import re
from pathlib import Path

import pytest
import torch

import hotpass
from hotpass._commands import main
from hotpass._lowering import aot, core
from hotpass._runtime.executable import Executable
from hotpass._support import errors, reproducer

SECRET = 1234.5


@pytest.fixture(autouse=True)
def lenient(monkeypatch, tmp_path):
    monkeypatch.setenv("HOTPASS_STRICT", "0")
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(errors, "_warned", set())


def warning_of_a_step():
    layer, x = torch.nn.Linear(3, 3), torch.full((2, 3), SECRET)
    torch.nn.init.constant_(layer.weight, SECRET)
    with pytest.warns(hotpass.FallbackWarning) as caught:
        result = hotpass.compile(lambda x: layer(x).tanh())(x)
    torch.testing.assert_close(result, layer(x).tanh())
    return str(caught[0].message)


def path_in(message):
    return Path(re.search(r"is in (\S+\.ir)", message)[1])


def fail(*args, **kwargs):
    raise RuntimeError("out of order")


def test_failure_of_the_core_happens_again_in_opt(monkeypatch, capsys):
    def damaged(text, *args, **kwargs):
        return Executable(text.replace("aten.tanh.default(", "tanh(1, "), *args, **kwargs)

    monkeypatch.setattr(core, "Executable", damaged)
    message = warning_of_a_step()
    path = path_in(message)
    content = path.read_text()
    assert "1234" not in content and len(content) < 10_000
    command = re.search("# To reproduce: hotpass (.*)", content)[1].replace("FILE", str(path))
    assert main.main(command.split()) == 1
    reason = re.search(r"line \d+: (.*)", capsys.readouterr().err)[1]
    assert "pointwise" in reason and reason in message


def test_failure_before_the_core_saves_the_captured_graph(monkeypatch):
    monkeypatch.setattr(aot, "lower", fail)
    content = path_in(warning_of_a_step()).read_text()
    assert "RuntimeError: out of order" in content and re.search(r"f32\[3, 3\].*", content)
    assert "tanh()" in content and "1234" not in content


def test_failure_in_a_late_backward_gives_a_reproducer(monkeypatch):
    x = torch.ones(3, requires_grad=True)
    first, _ = hotpass.compile(lambda x: (x.sin(), x.cos()))(x)
    monkeypatch.setattr(Executable, "_load", fail)
    with pytest.warns(hotpass.FallbackWarning, match="out of order") as caught:
        first.sum().backward()
    assert "aten.cos.default" in path_in(str(caught[0].message)).read_text()
    assert torch.equal(x.grad, x.cos())


def test_unwritable_folder_is_no_second_failure(monkeypatch, tmp_path):
    (tmp_path / "cache").mkdir(mode=0o700)
    (tmp_path / "cache/reproducers").touch()
    monkeypatch.setattr(aot, "lower", fail)
    assert "could not be saved" in warning_of_a_step()


def test_only_the_latest_are_kept():
    paths = [path_in(reproducer.save(RuntimeError(number))) for number in range(25)]
    assert len(list(paths[0].parent.iterdir())) == 20
    assert paths[-1].exists()
