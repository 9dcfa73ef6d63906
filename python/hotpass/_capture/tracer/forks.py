"""Lets a forked process, such as a loader worker, compile for the CPU after its parent used a GPU.

CUDA cannot start there, but Dynamo reads its generator and stream whenever it counts a GPU.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

_QUESTIONS = (torch.cuda.is_available, torch.cuda.device_count, torch.accelerator.is_available)
_true_counts: list[Callable[[], int]] = []  # torch's own function, while it is replaced


@contextlib.contextmanager
def hiding_lost_gpus() -> Iterator[None]:
    if not torch.cuda._is_in_bad_fork():
        yield
        return
    _true_counts.append(torch._C._cuda_getDeviceCount)
    try:
        with _counting(lambda: 0):
            yield
    finally:
        _true_counts.pop()


def call_torch(original: Callable[..., Any], function: Any, *args: Any) -> Any:
    """The user's code gets the answer that it would get in eager."""
    if not _true_counts or function.value not in _QUESTIONS:
        return original(function, *args)
    with _counting(_true_counts[0]):
        return original(function, *args)


def _counting(count: Callable[[], int]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(torch._C, "_cuda_getDeviceCount", count)
