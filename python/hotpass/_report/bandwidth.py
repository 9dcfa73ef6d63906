"""How fast a device's memory is, as the limit that kernels are held against."""

import functools
import time

import torch

_BYTES = 256 << 20  # more than a cache holds
_REPEATS = 3


def measure(device: str) -> float | None:
    """The bytes that a large copy reads and writes in a second. None if there is no room for it."""
    try:
        return _measure(torch.device(device), torch.get_num_threads())
    except torch.OutOfMemoryError:
        return None


@functools.cache
def _measure(device: torch.device, threads: int) -> float:
    source, target = torch.ones(2, _BYTES, dtype=torch.uint8, device=device)
    return 2 * _BYTES / min(_seconds_to_copy(source, target) for _ in range(_REPEATS))


def _seconds_to_copy(source: torch.Tensor, target: torch.Tensor) -> float:
    if not source.is_cuda:
        begin = time.perf_counter()
        target.copy_(source)
        return time.perf_counter() - begin
    stream = torch.cuda.current_stream(source.device)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    target.copy_(source)  # keeps the GPU busy while the next launch is on its way
    start.record(stream)
    target.copy_(source)
    stop.record(stream)
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3
