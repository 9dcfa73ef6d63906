"""Has the core compile a frame's graph on another thread, while Dynamo is still tracing the frame.

The graph is a guess: the one that the frame gave in an earlier process. What is compiled from it
is used only if Dynamo arrives at the very same entry of the trace cache.
"""

import contextlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._guards import CompileContext

from hotpass._lowering import trace_cache
from hotpass._lowering.core import build
from hotpass._runtime.executable import Executable
from hotpass._support import disk_cache

_KIND = "guess"
_FEWEST_WEIGHTS = 64  # with fewer, the core has little to do


class _Frame(NamedTuple):
    name: str  # the same in the next run of the program
    guess: str | None = None  # a key of the trace cache
    trace: trace_cache.Trace | None = None  # what was under that key, which another rank may change
    executable: Future[Executable] | None = None


_frame: _Frame | None = None  # Dynamo compiles one at a time


def begin(output: Any) -> None:
    """Is told when Dynamo starts on a frame, or starts again."""
    global _frame
    name = _name(output.root_tx)
    if name is None:
        _frame = None
    elif _frame is None or _frame.name != name:
        _frame = _guess(name)


def finish(key: str | None, trace: trace_cache.Trace | None) -> Executable | None:
    """Takes the key and the cached trace of the frame's graph. Gives it if it has been compiled."""
    global _frame
    frame, _frame = _frame, None
    if frame is None or key is None:
        return None
    if key != frame.guess:
        disk_cache.store(_KIND, frame.name, key.encode())
    elif frame.executable is not None and _content(trace) == _content(frame.trace):
        with contextlib.suppress(Exception):  # the usual way will report it
            executable = frame.executable.result()
            # The trace may have been changing this setting when the other thread read it.
            if executable.deterministic == torch.are_deterministic_algorithms_enabled():
                return executable
    return None


def _content(trace: trace_cache.Trace | None) -> Any:
    """All that may differ under one key. The constant tensors do not."""
    return trace and (trace.text, [x for x in trace.objects if not isinstance(x, torch.Tensor)])


def _name(tx: Any) -> str | None:
    owner = tx.f_locals.get("self")
    if not isinstance(owner, torch.nn.Module) or os.environ.get("HOTPASS_DUMP"):
        return None
    try:
        weights = [x for module in owner.modules() for x in module._parameters.values()]
    except AttributeError:  # the frame is its constructor
        return None
    if len(weights) < _FEWEST_WEIGHTS:
        return None
    code, turn = tx.f_code, CompileContext.current_compile_id()
    place = f"{code.co_filename}:{code.co_firstlineno} {type(owner).__qualname__} {turn}"
    # Another rank's guess would load kernels on that rank's GPU, and leave a context there.
    devices = sorted({str(x.device) for x in weights if x is not None})
    return "\n".join([place, f"{len(weights)} on {devices}", *trace_cache.environment()])


def _guess(name: str) -> _Frame:
    key = (disk_cache.load(_KIND, name) or b"").decode()
    entry = trace_cache.read(key) if key else None
    if entry is None:
        return _Frame(name, key)
    pool = ThreadPoolExecutor(1, thread_name_prefix="hotpass")
    executable = pool.submit(
        build, entry.trace.text, entry.trace.objects, float8=entry.trace.float8
    )
    pool.shutdown(wait=False)
    return _Frame(name, key, entry.trace, executable)
