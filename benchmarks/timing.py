"""Times work on the GPU."""

from collections.abc import Callable

import torch


def mean_milliseconds(step: Callable[[], object], steps: int) -> float:
    """Of `steps` calls in a row, after one that is not timed."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(steps):
        step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / steps
