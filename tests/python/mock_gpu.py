"""Runs Python on a GPU that computes nothing: see mock_cuda.h."""

import ctypes
import re
import subprocess
from pathlib import Path

import torch

MOCK = Path(__file__).with_name("mock_cuda.h")
CORE = Path(__file__).parents[2] / "src/cuda"


def build(folder):
    """Gives the environment of a process that is to see the mock."""
    sources = [*CORE.glob("driver/driver.cpp"), *CORE.glob("libraries/*.cpp")]
    names = {n for s in sources for n in re.findall(r'library\.\w+\("(\w+)"\)', s.read_text())}
    for library in ("c10_cuda", "torch_cuda", "torch_python"):
        path = Path(torch.__file__).with_name("lib") / f"lib{library}.so"
        symbols = subprocess.check_output(["nm", "-D", "--undefined-only", path], text=True)
        names |= set(re.findall(r"(\w+)@libcudart", symbols))
    others = [name for name in names if f"{name}(" not in MOCK.read_text()]
    text = "\n".join(
        [f'#include "{MOCK}"', *(f'extern "C" int {n}() {{ return 0; }}' for n in others)]
    )
    library = Path(folder, "libcuda.so.1")
    flags = "-std=c++20 -O1 -foptimize-sibling-calls -shared -fPIC -Wl,-soname,libcuda.so.1"
    command = ["g++", *flags.split(), "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=text, text=True, check=True)
    # PTX says how many bytes each kernel's parameters have.
    return {"LD_PRELOAD": str(library), "HOTPASS_CUDA_TARGET": "compute_90"}


def counter(name):
    """One of the mock's variables, in a process that sees it."""
    return ctypes.c_uint64.in_dll(ctypes.CDLL("libcuda.so.1"), f"mock_{name}")
