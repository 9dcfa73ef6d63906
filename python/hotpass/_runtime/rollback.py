"""Takes back what a failed forward has written into its inputs.

A program writes in another order than eager, so it may fail with a later write made and an earlier
one still to come. Once all are taken back, `_capture/failures.py` has eager run as far as it gets.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hotpass import _core
from hotpass._runtime.speculation import start_forward
from hotpass._support.errors import PartialStepError, summarize

_MOST_COPIED_BYTES = 1 << 20  # at each call
_IS_CLEAN = "hotpass_is_clean"  # of an exception


class Forward:
    """Runs the program of a forward, or of a whole step."""

    def __init__(self, runner: _core.Runner) -> None:
        self._runner = runner
        self._writes = bool(runner.written_inputs)
        self._early = runner.inputs_written_early  # before the last action that may raise

    def run(self, args: list[Any], keeps: bool = False) -> list[Any]:
        """Empties `args`. With `keeps`, the last result is a `_core.Kept`."""
        inputs = args.copy() if self._writes else []
        copies = self._copy_early_writes(inputs) if self._early else {}
        run = start_forward(self._runner, args, keeps)
        try:
            return run.finish()
        except Exception as error:
            _take_back(run, inputs, copies, error)
            raise

    def _copy_early_writes(self, inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
        copies, room = {}, _MOST_COPIED_BYTES
        for position in self._early:
            if (room := room - inputs[position].nbytes) < 0:
                break
            copies[position] = inputs[position].detach().clone()
        return copies


def _take_back(
    run: _core.Run, inputs: Sequence[Any], copies: dict[int, torch.Tensor], error: Exception
) -> None:
    written = run.written_inputs
    lost = [inputs[position] for position in written if position not in copies]
    lacks_memory = run.is_allocating or isinstance(error, (torch.OutOfMemoryError, MemoryError))
    if lacks_memory:  # Eager would run out at another point too, but not with an update half made.
        lost = [x for x in lost if x.requires_grad]
    if lost:
        raise PartialStepError(
            f"A compiled graph failed after it had written into {len(lost)} of its inputs, so they "
            "may not hold what they would in eager. Restore them, as from a checkpoint, before you "
            f"go on. The failure was {summarize(error)}"
        ) from error
    for position in copies.keys() & written:
        inputs[position].data.copy_(copies[position])
    vars(error)[_IS_CLEAN] = not lacks_memory


def may_run_again(error: Exception) -> bool:
    """Whether its program has left no write behind, and eager would raise it too."""
    return bool(vars(error).pop(_IS_CLEAN, False))
