"""Runs the CUDA that Hotpass generates on the CPU, with emulated warps."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from hotpass import _core
from hotpass._runtime import kernels, nvrtc

HEADER = Path(__file__).with_name("emulated_cuda.h")
TEMPLATE_HEADER = HEADER.with_name("emulated_tensor_cores.h")
# A wide access at an odd address faults on a GPU, so it must here too.
FLAGS = ["-std=c++20", "-Og", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi"]
FLAGS += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
FLAGS += ["-shared", "-fPIC", "-fvisibility=hidden"]
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    FLAGS += ["-fsanitize=address", "--param=asan-stack=0"]


class Emulator:
    """Stands in for the CPU's toolchain, and asks for CUDA."""

    identity = " ".join(FLAGS) + HEADER.read_text() + TEMPLATE_HEADER.read_text()

    def __init__(self, capability=90):
        self.target = _core.Target(cuda=True, capability=capability, processors=4)
        self.sources = []

    def compile(self, source):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            header, entry = ["-include", HEADER], source.name
            if source.is_template:
                is_bfloat16 = "using Element = bf16;" in source.text
                header = [f"-DEMULATED_BFLOAT16={is_bfloat16:d}", "-include", TEMPLATE_HEADER]
                if float8 := re.search(r"k32\.f32\.e\dm(\d)\.e\dm(\d)", source.text):
                    header.append(f"-DEMULATED_MANTISSAS={float8[1]},{float8[2]}")
                if blocks := re.search(r"__cluster_dims__\((\d+)", source.text):
                    header.append(f"-DEMULATED_CLUSTER={blocks[1]}")
                before_kernel = source.text.partition("__global__")[0]
                entry = re.findall(r"(?m)^namespace (\w+) \{", before_kernel)[-1] + f"::{entry}"
            subprocess.run(
                ["g++", *FLAGS, *header, "-x", "c++", "-", "-o", library],
                input=f"{source.text}\nEMULATE({entry})\n".encode(),
                env={**os.environ, "LD_PRELOAD": ""},
                check=True,
            )
            return library.read_bytes()

    def load(self, source, image):
        self.sources.append(source)
        # The loader knows a library by its path and its inode, so each stays until the end.
        library = Path(tempfile.mkdtemp(dir=_libraries.name), "kernel.so")
        library.write_bytes(image)
        return ctypes.cast(ctypes.CDLL(library).emulated_entry, ctypes.c_void_p).value


def assert_compiles_for(source, card):
    """With torch's NVRTC, and with the oldest that a supported torch has, which accepts less."""
    compilers = [nvrtc.library()]
    if path := os.environ.get("HOTPASS_TEST_NVRTC12"):
        compilers.append(nvrtc.open_library(Path(path)))
    for compiler in compilers:
        assert nvrtc.compile_with(compiler, source, card).startswith(b"\x7fELF")


_libraries = tempfile.TemporaryDirectory()


@pytest.fixture
def emulated_cuda(monkeypatch):
    """While it lasts, kernels for CPU tensors are generated as CUDA."""
    emulator = Emulator()
    monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    return emulator
