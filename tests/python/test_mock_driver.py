"""Loading kernels on a node with several GPUs, against a driver that only takes notes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DRIVER_SOURCE = Path(__file__).parents[2] / "src/cuda/driver/driver.cpp"
# A context is its device's number plus one.
MOCK = """
extern "C" {
long current, retained, loaded;  // the last two have a bit for each device
int cuGetExportTable() { return 1; }  // NVRTC looks for the driver's own cache
int cuDeviceGetCount(int* count) { *count = 8; return 0; }
int cuDeviceGet(int* handle, int device) { *handle = device; return 0; }
int cuDevicePrimaryCtxRetain(long* to, int k) { retained |= 1 << k; *to = k + 1; return 0; }
int cuCtxGetCurrent(long* to) { *to = current; return 0; }
int cuCtxSetCurrent(long context) { current = context; return 0; }
int cuModuleLoadData(long* to, void*) { loaded |= 1 << (current - 1); *to = current; return 0; }
}
"""
RANK = """
import ctypes, json, sys, types
import torch
from hotpass import _core
from hotpass._runtime import kernels

driver, device = ctypes.CDLL(sys.argv[1]), int(sys.argv[2])
card = types.SimpleNamespace(major=8, minor=0, multi_processor_count=108, L2_cache_size=1 << 25)
torch.cuda.get_device_properties = lambda index: card
tensor = f"f32[4096]{{1}}@cuda:{device}"
text = f"func @main(%x: {tensor}) {{ %y: {tensor} = aten.sin.default(%x) return (%y) }}"
options = _core.Options({-1: _core.Target(False), device: kernels.target(device)})
sources = _core.Compilation(text, options).forward().sources()
kernels.load([kernels.Source(name, code, device, False) for name, code in sources.items()])
notes = {k: ctypes.c_long.in_dll(driver, k).value for k in ("current", "retained", "loaded")}
print(json.dumps(notes | {"compiled": kernels.compiled_count()}))
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_each_rank_touches_its_own_gpu_and_a_node_compiles_once(tmp_path, monkeypatch):
    names = set(re.findall(r'library\.require\("(\w+)"\)', DRIVER_SOURCE.read_text()))
    others = [
        f'extern "C" int {name}() {{ return 0; }}' for name in names if name + "(" not in MOCK
    ]
    library = tmp_path / "libcuda.so.1"
    command = [
        "g++",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-x",
        "c++",
        "-",
        "-o",
        library,
    ]
    subprocess.run(command, input="\n".join([MOCK, *others]), text=True, check=True)
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path / "cache"))
    for device, compiled in ((5, 1), (2, 0)):
        printed = subprocess.check_output([sys.executable, "-c", RANK, library, str(device)])
        touched = {"retained": 1 << device, "loaded": 1 << device}
        assert json.loads(printed) == {"current": 0, "compiled": compiled} | touched
