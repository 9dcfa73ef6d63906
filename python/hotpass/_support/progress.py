"""One line on a terminal, for as long as a slow compile lasts."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

import torch.distributed

from hotpass._support.ranks import has_process_group

_SILENT_SECONDS = 2.0
_ERASE_LINE = "\r\x1b[K"
_in_use = threading.Lock()


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Shows how long the enclosed compile has taken, unless another one already does."""
    if not (_is_terminal(sys.stderr) and _rank() == 0 and _in_use.acquire(blocking=False)):
        yield
        return
    done = threading.Event()
    display = threading.Thread(target=_display, args=(sys.stderr, done), daemon=True)
    try:
        display.start()
        yield
    finally:
        done.set()
        _in_use.release()
        if display.is_alive():
            display.join()


def _display(terminal: TextIO, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_SILENT_SECONDS):
        return
    while not done.is_set():
        line = f"Hotpass is compiling ({time.monotonic() - start:.0f} s)"
        print(_ERASE_LINE + line, end="", file=terminal, flush=True)
        done.wait(0.5)
    print(_ERASE_LINE, end="", file=terminal, flush=True)


def _is_terminal(stream: object) -> bool:
    try:
        return bool(stream.isatty())  # type: ignore[attr-defined]
    except (AttributeError, ValueError):  # replaced by something else, or closed
        return False


def _rank() -> int:
    if has_process_group():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "0")
    return int(rank) if rank.isdigit() else 0
