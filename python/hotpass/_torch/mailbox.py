"""Brings a count from a GPU to the host without draining the GPU's queue.

Forward posts the count and keeps a ticket, a plain integer. Backward collects it. The count says
how much work may be skipped, so 0 is always a safe answer.
"""

import itertools

import torch

_SLOTS = 256  # forwards that may be waiting for their backward
_tickets = itertools.count()
_letters: dict[int, tuple[torch.Tensor, torch.Event]] = {}


def post(count: torch.Tensor) -> int:
    """Starts the copy. A ticket below zero carries the count itself."""
    if not count.is_cuda:
        return -1 - int(count)
    if torch.cuda.is_current_stream_capturing():
        return -1  # a replay may have other labels
    ticket = next(_tickets)
    copy = count.to("cpu", non_blocking=True)
    _letters[ticket] = copy, torch.cuda.current_stream(count.device).record_event()
    _letters.pop(ticket - _SLOTS, None)
    return ticket


def collect(ticket: int) -> int:
    if ticket < 0:
        return -1 - ticket
    letter = _letters.get(ticket)
    if letter is None or torch.cuda.is_current_stream_capturing():
        return 0
    letter[1].synchronize()
    return int(letter[0])
