"""Kernels that only timing may choose compile in the background."""

import threading

import pytest

from hotpass._runtime import kernels


class Toolchain:
    identity = "a test's"

    def __init__(self):
        self.begun, self.may_finish = threading.Event(), threading.Event()
        self.order = []

    def compile(self, source):
        if source.name == "slow":
            self.begun.set()
            assert self.may_finish.wait(60)
        if source.name == "broken":
            raise RuntimeError("it does not compile")
        self.order.append(source.name)
        return source.text.encode()

    def load(self, source, image):
        return len(image)


@pytest.fixture
def tools(monkeypatch, tmp_path):
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path))
    toolchain = Toolchain()
    monkeypatch.setattr(kernels, "toolchain", lambda device: toolchain)
    return toolchain


def sources(*names):
    return [kernels.Source(name, name, -1, False) for name in names]


def test_they_wait_for_needed_kernels_and_compile_once(tools):
    step = threading.Thread(target=kernels.load, args=[sources("slow")])
    step.start()
    assert tools.begun.wait(60)
    kernels.compile_in_background(sources("other"))
    threading.Timer(0.1, tools.may_finish.set).start()
    assert kernels.load(sources("other")) == [len("other")]
    step.join()
    assert tools.order == ["slow", "other"]


def test_one_that_fails_is_left_out_unless_in_strict_mode(tools, monkeypatch):
    kernels.compile_in_background(sources("broken"))
    with pytest.raises(RuntimeError, match="does not compile"):
        kernels.load(sources("broken"))
    monkeypatch.delenv("HOTPASS_STRICT")
    assert kernels.load(sources("broken")) == [0]
