"""What the core needs from Python while it captures a CUDA graph.

During a capture, CUDA refuses to wait for the whole device in any thread, and drops the capture
too. So torch's functions that do wait take turns with captures.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotpass._compat import patches
from hotpass._compat.table import CUDA_GRAPHS

_PATIENCE = 0.5  # seconds after which a capture is left for a later step


class _Turns:
    """Any number of threads may wait for the device, or one may capture. A capture goes first."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting = 0
        self.capturing: int | None = None  # the thread


_turns = _Turns()
os.register_at_fork(after_in_child=_turns.__init__)  # type: ignore[misc]


@functools.cache
def prepare() -> None:
    """Comes some steps before the first capture, so that no wait has begun unseen by then."""
    if CUDA_GRAPHS.check():
        patches.install(CUDA_GRAPHS)


@torch.compiler.disable
def outside_captures(wait: Callable[..., Any], *args: Any) -> Any:
    with _turns.changed:
        _turns.changed.wait_for(lambda: _turns.capturing in (None, threading.get_ident()))
        _turns.waiting += 1
    try:
        return wait(*args)
    finally:
        with _turns.changed:
            _turns.waiting -= 1
            _turns.changed.notify_all()


def begin() -> bool:
    """Gives whether this thread may capture. If so, it must call `end`."""
    may_capture = False
    with _turns.changed:
        if not CUDA_GRAPHS.is_on or _turns.capturing is not None:
            return False
        try:
            _turns.capturing = threading.get_ident()
            may_capture = _turns.changed.wait_for(lambda: _turns.waiting == 0, _PATIENCE)
        finally:
            if not may_capture:
                end()
    return may_capture


def end() -> None:
    with _turns.changed:
        _turns.capturing = None
        _turns.changed.notify_all()


def call(
    operator: Callable[..., Any],
    device: torch.device,
    stream: int,
    targets: Sequence[torch.Tensor | None],
    args: Sequence[Any],
) -> bool:
    """Captures an operator on `stream`, with copies of its results. Gives whether that worked.

    What the operator allocates comes from a pool that only graphs use. Those that were captured on
    one stream are replayed one after another, so they can share it.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return False
    pool = _pool_of(device.index, stream)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream, device)):
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
        try:
            results = operator(*args)
            for target, result in zip(targets, _as_tuple(results), strict=True):
                if target is not None:
                    target.copy_(result)
        except RuntimeError:  # it has just run, so the capture is what it cannot bear
            return False
        finally:
            torch._C._cuda_endAllocateToPool(device.index, pool)
    return True


@functools.cache
def _pool_of(device: int, stream: int) -> Any:
    return torch.cuda.graph_pool_handle()


def _as_tuple(results: Any) -> Sequence[Any]:
    return (results,) if isinstance(results, torch.Tensor) else results  # type: ignore[no-any-return]
