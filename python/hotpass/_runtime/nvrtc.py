"""Compiles kernels for a GPU, with the NVRTC that torch installs."""

import ctypes
import functools
import importlib.util
import os
import re
from pathlib import Path

import torch

from hotpass import _core
from hotpass._runtime.source import Source

# A fused multiply-add skips a rounding, so two readers of one product could disagree.
OPTIONS = ("--fmad=false",)


def open_library(path: Path) -> _core.Nvrtc:
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens it by name alone
    return _core.Nvrtc(str(path))


@functools.cache
def library() -> _core.Nvrtc:
    if chosen := os.environ.get("HOTPASS_NVRTC"):
        return open_library(Path(chosen))
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or []) if wheels else []:
        for path in Path(folder).glob(f"*/lib/{name}"):
            return open_library(path)
    return _core.Nvrtc(name)


def choose_architecture(capability: int, known: list[int]) -> str:
    """Machine code where NVRTC knows the card, and else PTX that the driver finishes."""
    if forced := os.environ.get("HOTPASS_CUDA_TARGET"):
        if not re.fullmatch(r"(sm|compute)_\d+", forced):
            raise ValueError(
                f"HOTPASS_CUDA_TARGET is {forced!r}; it should be like sm_75 or compute_61"
            )
        return forced
    if capability in known:
        return f"sm_{capability}"
    if older := [number for number in known if number < capability]:
        return f"compute_{max(older)}"
    raise RuntimeError(
        f"this torch's NVRTC starts at sm_{min(known)}, but the GPU is sm_{capability}; "
        "install a build of torch for CUDA 12.6"
    )


def compile_with(compiler: _core.Nvrtc, source: Source, architecture: str) -> bytes:
    if not source.is_template:
        return compiler.compile(source.text, architecture, (*OPTIONS, *_quicker(compiler)))
    # Hopper's own instructions are in no other architecture, and in no PTX for later ones.
    is_hopper = architecture.endswith("_90")
    return compiler.compile(source.text, "sm_90a" if is_hopper else architecture, [])


def _quicker(compiler: _core.Nvrtc) -> list[str]:
    """Leaves out declarations that no kernel uses. NVRTC parses them under one lock."""
    return ["--minimal"] if tuple(map(int, compiler.version().split("."))) >= (12, 4) else []


class Nvrtc:
    def __init__(self, device: int) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._library = library()
        self._architecture = choose_architecture(
            10 * properties.major + properties.minor, self._library.architectures()
        )
        self.target = _core.Target(
            cuda=True,
            capability=int(self._architecture.partition("_")[2]),
            processors=properties.multi_processor_count,
            cache_bytes=properties.L2_cache_size,
        )
        self.identity = f"NVRTC {self._library.version()} {self._architecture}"

    def compile(self, source: Source) -> bytes:
        return compile_with(self._library, source, self._architecture)

    def load(self, source: Source, image: bytes) -> int:
        return _core.load_module(source.device, image)


@functools.cache
def toolchain(device: int) -> Nvrtc:
    return Nvrtc(device)
