"""Gives an eager run of a graph the random numbers that its compiled run drew."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _autograd
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from hotpass._runtime import draws
from hotpass._runtime.executable import Executable, Randomness

_LARGEST_SEED = 2**63 - 2  # as in `Decomposer::random_stream`


class Unrepeatable(Exception):
    """A second run would not give the values of the first."""


class RngReplay:
    """What one call takes from the generators, between `RngReplay(...)` and `end()`."""

    def __init__(self, randomness: Randomness) -> None:
        self._streams = randomness.streams
        self._generators = [
            torch.default_generator if device < 0 else torch.cuda.default_generators[device]
            for device in randomness.devices
        ]
        self._first = self._last = self._states()

    def end(self) -> None:
        self._last = self._states()

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """Draws the same again, and leaves the generators as it found them."""
        present = self._states()
        try:
            self._rewind(self._first)
            # The graph was traced under this dispatcher, which decides how dropout is spelled.
            spelling = enable_python_dispatcher() if self._streams else contextlib.nullcontext()
            with spelling, _CompiledDraws(has_streams=self._streams > 0) as compiled:
                yield
            # After a draw that only one of the two runs has made, the streams are shifted.
            if compiled.streams != self._streams:
                raise Unrepeatable
            if not all(map(torch.equal, self._states(), self._last)):
                raise Unrepeatable
        finally:
            self._rewind(present)

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _rewind(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


class _CompiledDraws(TorchDispatchMode):
    """Draws as the core does: from one seed for each device, and a stream for each call."""

    supports_higher_order_operators = True

    def __init__(self, *, has_streams: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._has_streams = has_streams  # if not, the call has left its draws to torch
        self._seeds: dict[torch.device, torch.Tensor] = {}
        self.streams = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A selective checkpoint would draw once more, after this mode has ended.
        if kwargs.get("generator") is not None or _autograd._top_saved_tensors_default_hooks(False):
            raise Unrepeatable
        if op is torch.ops.aten._cudnn_rnn.default and args[11] > 0 and args[12]:
            raise Unrepeatable  # cuDNN has a generator of its own for dropout
        with no_python_dispatcher():
            drawn = draws.draw(op, args, kwargs, self._uniform) if self._has_streams else None
        return op(*args, **kwargs) if drawn is None else drawn

    def _uniform(self, x: torch.Tensor) -> torch.Tensor:
        if x.device not in self._seeds:
            self._seeds[x.device] = torch.randint(
                -_LARGEST_SEED, _LARGEST_SEED, (), device=x.device
            )
        key = self._seeds[x.device] + self.streams
        self.streams += 1
        numbers: torch.Tensor = _philox(x.device).forward([key, x.numel()])[0]
        return numbers.view(x.shape)


@functools.cache
def _philox(device: torch.device) -> Executable:
    text = f"""
    symbol count min 0 hint 1048576
    func @main(%key: i64[]{{}}@{device}, %count: int(count)) {{
      %numbers: f32[count]@{device} = random(%key, 0)
      %result: f32[count]{{1}}@{device} = output(%numbers)
      return (%result)
    }}"""
    return Executable(text, [])
