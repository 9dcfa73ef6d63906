"""Keeps the schedule's collectives and the model's own in one order on all ranks.

Ranks that run different code reach a collective of the model, such as SyncBatchNorm's, at different
entries of the schedule. One could then wait in it, while another waits for an all-gather that the
first has not started. So, in a model that has such collectives, the ranks vote before each move:

    rank 0 (eager)        rank 1 (compiled)     what all do
    needs entry 5         is at a collective    run up to entry 5
    is at a collective    is at a collective    call the collective

Ranks that enter the same program together have the same order anyway, and run it without votes.
"""

from typing import NamedTuple

from hotpass._distributed.votes import Vote

_NO_NEED = 2**31 - 1


class Move(NamedTuple):
    position: int | None  # the least that any rank needs; None if no rank needs an entry
    has_collective: bool  # whether any rank is at a collective of the model
    is_unanimous: bool  # whether all are entering the same program


def vote_on_move(vote: Vote, need: int | None, at_collective: bool, program: int | None) -> Move:
    """`program` is a hash of all that decides the order of a program's collectives."""
    signature = 0 if program is None else 1 + program % (_NO_NEED - 1)
    need = _NO_NEED if need is None else need
    least, has_collective, highest, lowest = vote([-need, at_collective, signature, -signature])
    return Move(
        None if -least == _NO_NEED else -least, bool(has_collective), highest == -lowest != 0
    )
