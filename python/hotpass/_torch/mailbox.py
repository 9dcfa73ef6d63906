"""Brings a count from a GPU to the host without draining the GPU's queue.

Forward posts the count and keeps a ticket, a plain integer. Backward collects it. The count says
how much work may be skipped, so 0 is always a safe answer.
"""

import functools
import itertools
from dataclasses import dataclass

import torch

_SLOTS = 256  # forwards that may be waiting for their backward


@dataclass
class _Slot:
    count: torch.Tensor
    ticket: int = -1
    arrival: torch.cuda.Event | None = None


_tickets = itertools.count()


@functools.cache
def _slots() -> list[_Slot]:
    """Pinning memory is slow, so it is done once."""
    with torch.inference_mode(False):
        counts = torch.zeros(_SLOTS, 1, dtype=torch.int64, device="cpu", pin_memory=True)
        return [_Slot(count) for count in counts]


def post(count: torch.Tensor) -> int:
    """Starts the copy. A ticket below zero carries the count itself."""
    if not count.is_cuda:
        return -1 - int(count)
    if torch.cuda.is_current_stream_capturing():
        return -1  # a replay may have other labels
    ticket = next(_tickets)
    slot = _slots()[ticket % _SLOTS]
    slot.ticket = ticket
    if slot.arrival is not None:
        slot.arrival.synchronize()  # or a late copy on another stream could overwrite this one
    slot.count.copy_(count, non_blocking=True)
    slot.arrival = torch.cuda.current_stream(count.device).record_event()
    return ticket


class Collector:
    """Collects the counts of one graph, each of which comes from a numbered source.

    Waiting keeps the host from running ahead. So where the last step's count was 0, it takes this
    step's to be 0 too, and only looks at it a step later.
    """

    def __init__(self) -> None:
        self._previous: dict[int, int] = {}

    def __call__(self, ticket: int, source: int) -> int:
        previous, self._previous[source] = self._previous.get(source, -1), ticket
        may_guess = min(previous, ticket) >= 0 and not torch.are_deterministic_algorithms_enabled()
        return (
            0 if may_guess and _collect(previous, expired=1) == 0 else _collect(ticket, expired=0)
        )


def _collect(ticket: int, expired: int) -> int:
    if ticket < 0:
        return -1 - ticket
    slot = _slots()[ticket % _SLOTS]
    if slot.arrival is None or torch.cuda.is_current_stream_capturing():
        return 0
    slot.arrival.synchronize()
    count = int(slot.count)
    return count if slot.ticket == ticket else expired
