"""The terms of the schedule executor: kinds of entry, and phases of a step."""

import contextlib
import enum
from collections.abc import Iterator

import torch
from torch._C import _DisableAutocast, _DisableTorchDispatch


class Entry(str, enum.Enum):
    """The kinds of entry in src/sharding/schedule.h, by the names that the report gives them."""

    ALL_GATHER = "gather"
    WAIT_ALL_GATHER = "use"
    RELEASE = "release"
    REDUCE_SCATTER = "reduce"
    WAIT_REDUCE_SCATTER = "settle"
    OFFLOAD = "evict"
    WAIT_OFFLOAD = "vacate"
    RELOAD = "restore"


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the executor's own operators from autograd, autocast and dispatch modes."""
    with torch.no_grad(), _DisableAutocast(), _DisableTorchDispatch():
        yield
