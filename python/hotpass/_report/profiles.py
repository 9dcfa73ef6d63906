"""Reads when a device computed, and when it communicated, from a `torch.profiler` profile."""

from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_COMPUTING_ON_CPU = ("aten::", "hotpass_")


class Span(NamedTuple):
    name: str
    start: float  # in seconds
    end: float


def read_profile(profile: object) -> tuple[list[Span], list[Span]]:
    """The spans of compute and of collectives. Compute is the GPU's, if one was profiled."""
    if not isinstance(profile, torch.profiler.profile):
        raise TypeError(f"profile must be a torch.profiler.profile, not {type(profile).__name__}")
    results: Any = profile.profiler and profile.profiler.kineto_results
    if results is None:
        raise ValueError("the profile has not finished; call hotpass.explain after its with block")

    def spans(events: list[Any]) -> list[Span]:
        start = results.trace_start_ns()
        return [
            Span(e.name(), (e.start_ns() - start) / 1e9, (e.end_ns() - start) / 1e9) for e in events
        ]

    events = results.events()
    on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    collectives = [e for e in events if e.name().startswith("gloo:")]
    if on_gpu:
        collectives += [e for e in on_gpu if e.name().startswith("nccl")]
        work = [e for e in on_gpu if not e.is_user_annotation()]
        compute = [e for e in work if not e.name().startswith(("nccl", "Memcpy"))]
    else:
        # Gloo's own threads call operators too.
        threads = {e.start_thread_id() for e in events if e.name().startswith("c10d::")}
        work = [e for e in events if not threads or e.start_thread_id() in threads]
        compute = [e for e in work if e.name().startswith(_COMPUTING_ON_CPU)]
    return spans(compute), spans(collectives)


class StepProfiler:
    """Profiles one step, from 2 on. Steps are counted by the first optimizer that takes one."""

    def __init__(self, step: int) -> None:
        self._step, self._taken, self._optimizer = step, 0, 0
        self._profile: Any = None
        register_optimizer_step_post_hook(self._count)

    def finish(self) -> torch.profiler.profile | None:
        """The profile, if the step has been taken."""
        if self._taken == self._step - 1:
            self._profile.stop()
        return self._profile if self._taken >= self._step else None

    @torch.compiler.disable
    def _count(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        self._optimizer = self._optimizer or id(optimizer)
        if id(optimizer) != self._optimizer:
            return
        self._taken += 1
        if self._taken == self._step - 1:
            self._profile = torch.profiler.profile(acc_events=True)
            self._profile.start()
        elif self._taken == self._step:
            self._profile.stop()
