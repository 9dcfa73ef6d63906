"""Turns generated source into loaded code, by way of the cache."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from hotpass import _core
from hotpass._runtime import llvm, nvrtc
from hotpass._runtime.source import Source
from hotpass._support import disk_cache
from hotpass._support.errors import is_strict
from hotpass._support.history import log


class Toolchain(Protocol):
    """Compiles for one device."""

    target: _core.Target
    identity: str  # of all that decides what `compile` gives, besides the source

    def compile(self, source: Source) -> bytes: ...
    def load(self, source: Source, image: bytes) -> int: ...


_Key = tuple[Toolchain, bytes]

_BACKGROUND_NICENESS = 10
_POLL_SECONDS = 1.0

_loaded: dict[_Key, int] = {}
_in_background: dict[_Key, Future[bytes]] = {}
_in_foreground: set[Future[bytes]] = set()
_compiled: list[str] = []


def toolchain(device: int) -> Toolchain:
    return llvm.toolchain() if device < 0 else nvrtc.toolchain(device)


def target(device: int) -> _core.Target:
    return toolchain(device).target


def compiled_count() -> int:
    """How many kernels this process has compiled, not counting those from the cache."""
    return len(_compiled)


def load(sources: Sequence[Source]) -> list[int]:
    """The address of each source's code. Those that are new compile in parallel.

    It is 0 for one that has failed in the background.
    """
    keys = list(map(_key, sources))
    new = {key: source for key, source in zip(keys, sources, strict=True) if key not in _loaded}
    if new:
        pool = _pool()
        try:
            # Templates take the longest, so they start first.
            order = sorted(new, key=lambda key: not new[key].is_template)
            images = {k: _in_background.get(k) or _start(pool, new[k]) for k in order}
            for key, image in images.items():
                if key in _in_background and image.exception() and not is_strict():
                    log.info("The kernel %s is left out: %s", new[key].name, image.exception())
                    _loaded[key] = 0
                else:
                    _loaded[key] = key[0].load(new[key], image.result())
                _in_background.pop(key, None)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [_loaded[key] for key in keys]


def compile_in_background(sources: Sequence[Source]) -> None:
    """Compiles once no step waits for a kernel, on idle cores. `load` waits for the result."""
    pool = _pool(initializer=_give_way)
    for source in sources:
        if (key := _key(source)) not in _loaded and key not in _in_background:
            _in_background[key] = pool.submit(_image_after_others, source)
    pool.shutdown(wait=False)


def _start(pool: ThreadPoolExecutor, source: Source) -> Future[bytes]:
    _in_foreground.add(image := pool.submit(_image, source))
    image.add_done_callback(_in_foreground.discard)
    return image


def _image_after_others(source: Source) -> bytes:
    """NVRTC parses one source at a time, so a low priority alone would not keep out of the way."""
    while others := [image for image in _in_foreground.copy() if not image.done()]:
        wait(others, timeout=_POLL_SECONDS)  # which a cancelled future does not end
    return _image(source)


def _key(source: Source) -> _Key:
    return toolchain(source.device), hashlib.sha256(source.text.encode()).digest()


def _pool(initializer: Callable[[], None] | None = None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "hotpass", initializer)


def _give_way() -> None:
    """Lowers this thread's priority."""
    with contextlib.suppress(OSError):
        thread = threading.get_native_id()
        niceness = os.getpriority(os.PRIO_PROCESS, thread) + _BACKGROUND_NICENESS
        os.setpriority(os.PRIO_PROCESS, thread, niceness)


def _image(source: Source) -> bytes:
    tools = toolchain(source.device)
    key = f"{tools.identity}\n{source.text}"
    image = disk_cache.load("kernel", key)
    if image is None:
        _compiled.append(source.name)
        image = tools.compile(source)
        disk_cache.store("kernel", key, image)
        log.debug("Compiled the kernel %s", source.name)
    else:
        log.debug("Read the kernel %s from the cache", source.name)
    return image
