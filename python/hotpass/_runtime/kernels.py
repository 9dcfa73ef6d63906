"""Turns generated source into loaded code, by way of the cache."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from hotpass import _core
from hotpass._runtime import llvm, nvrtc
from hotpass._runtime.source import Source
from hotpass._support import disk_cache
from hotpass._support.history import log


class Toolchain(Protocol):
    """Compiles for one device."""

    target: _core.Target
    identity: str  # of all that decides what `compile` gives, besides the source

    def compile(self, source: Source) -> bytes: ...
    def load(self, source: Source, image: bytes) -> int: ...


_loaded: dict[tuple[Toolchain, bytes], int] = {}
_compiled: list[str] = []


def toolchain(device: int) -> Toolchain:
    return llvm.toolchain() if device < 0 else nvrtc.toolchain(device)


def target(device: int) -> _core.Target:
    return toolchain(device).target


def compiled_count() -> int:
    """How many kernels this process has compiled, not counting those from the cache."""
    return len(_compiled)


def load(sources: Sequence[Source]) -> list[int]:
    """The address of each source's code. Those that are new compile in parallel."""
    keys = [(toolchain(s.device), hashlib.sha256(s.text.encode()).digest()) for s in sources]
    new = {key: source for key, source in zip(keys, sources, strict=True) if key not in _loaded}
    if new:
        # Templates take the longest, so they start first.
        new = dict(sorted(new.items(), key=lambda item: not item[1].is_template))
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="hotpass")
        try:
            images = pool.map(_image, new.values())
            for (key, source), image in zip(new.items(), images, strict=True):
                _loaded[key] = key[0].load(source, image)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [_loaded[key] for key in keys]


def _image(source: Source) -> bytes:
    tools = toolchain(source.device)
    key = f"{tools.identity}\n{source.text}"
    image = disk_cache.load("kernel", key)
    if image is None:
        image = tools.compile(source)
        _compiled.append(source.name)
        disk_cache.store("kernel", key, image)
        log.debug("Compiled the kernel %s", source.name)
    else:
        log.debug("Read the kernel %s from the cache", source.name)
    return image
