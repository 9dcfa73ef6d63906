"""The calls that Dynamo leaves in its graph as one node each, without looking inside.

Calling an operation does what the user's call does, so that the graph can still run eagerly.
`record` adds the same to a program.
"""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from hotpass._compat.modes import Modes
from hotpass._step.code import Code, is_torchs
from hotpass._step.host import Untraceable
from hotpass._step.kinds import one_of_each_kind
from hotpass._step.memory import Memory, Ref
from hotpass._step.numbers import DeviceNumber, from_term
from hotpass._step.objects import Held, HeldModule, HeldOptimizer, HeldScaler, Reading
from hotpass._step.shadows import Shadow
from hotpass._step.tensors import Recorder, Traced


class Linking(Protocol):
    """The step that is being recorded."""

    reading: Reading
    memory: Memory
    recorder: Recorder
    overflows: dict[HeldScaler, dict[HeldOptimizer, Any]]  # since the scaler's last update
    afterwards: list["Operation"]

    def shadow(self, optimizer: HeldOptimizer) -> Shadow: ...
    def step(self, optimizer: HeldOptimizer, run: Any, skips: Ref | None) -> None: ...


class Operation:
    can_overtake = False  # whether it may come before the ordinary nodes that precede it
    marks = ""  # the user's line

    def __init__(self, *objects: Held) -> None:
        self.objects = objects
        self.__name__ = type(self).__name__

    def record(self, step: Linking, *args: Any) -> Ref | None:
        raise NotImplementedError


class Backward(Operation):
    """It is recorded together with the section before it."""

    def __call__(self, loss: torch.Tensor) -> None:
        loss.backward()


class GetGradient(Operation):
    """Dynamo has gone on in the belief that there is one, or that there is none."""

    can_overtake = True

    def __call__(self, tensor: torch.Tensor, exists: bool) -> Any:
        if (tensor.grad is not None) != exists:
            raise RuntimeError("a gradient is None where it was not when the step was traced")
        return tensor.grad

    def record(self, step: Linking, tensor: Ref, exists: bool) -> Ref | None:  # type: ignore[override]
        gradient = step.memory.gradient(tensor)
        if (gradient is not None) != exists:
            raise Untraceable("it reads a gradient whose presence was not foreseen")
        return gradient


class SetGradient(Operation):
    can_overtake = True

    def __call__(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
        tensor.grad = gradient

    def record(self, step: Linking, tensor: Ref, gradient: Ref | None) -> None:  # type: ignore[override]
        step.memory.set_gradient(tensor, gradient)


def parameters_of(step: Linking, held: Held) -> list[Any]:
    if isinstance(held, HeldOptimizer):
        return list(step.shadow(held).parameters())
    leaves = step.reading.leaves
    refs = [step.memory.leaf(k) for k in step.reading.spans[held] if leaves[k] is not None]
    if isinstance(held, HeldModule):  # each once, in torch's order
        refs = [step.memory.refs[id(p)] for p in held.get().parameters()]
    return list(map(step.recorder.tensor, refs))


class ZeroGrad(Operation):
    """Of an optimizer or of a module."""

    def __init__(self, owner: Held, set_to_none: bool) -> None:
        super().__init__(owner)
        self._set_to_none = set_to_none

    can_overtake = True

    def __call__(self) -> None:
        self.objects[0].get().zero_grad(self._set_to_none)

    def record(self, step: Linking) -> None:  # type: ignore[override]
        parameters = parameters_of(step, self.objects[0])
        with step.recorder.recording():
            for parameter in parameters:
                if self._set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.zero_()


class Clip(Operation):
    """One of torch's functions that clip the gradients of a module or of a list of tensors."""

    def __init__(self, function: Any, parameters: Held, settings: dict[str, Any]) -> None:
        super().__init__(parameters)
        self._function, self._settings = function, settings

    def __call__(self) -> Any:
        found = self.objects[0].get()
        return self._function(
            found if type(found) is list else found.parameters(), **self._settings
        )

    def record(self, step: Linking) -> Ref | None:  # type: ignore[override]
        parameters = parameters_of(step, self.objects[0])
        with step.recorder.recording():
            norm = self._function(parameters, **self._settings)
        return None if norm is None else norm._ref


class OptimizerStep(Operation):
    """The method `step` below torch's hooks. Its arguments are new values for `settings`."""

    def __init__(
        self,
        function: Any,
        optimizer: HeldOptimizer,
        settings: Sequence[tuple[int, str]],
        scaler: HeldScaler | None,
    ) -> None:
        super().__init__(optimizer, *filter(None, [scaler]))
        self._function, self._settings = function, settings
        self._optimizer, self._scaler = optimizer, scaler
        self._modes = Modes.current()

    def __call__(self, *values: Any) -> None:
        optimizer = self._optimizer.get()
        for (group, key), value in zip(self._settings, values, strict=True):
            optimizer.param_groups[group][key] = value.item() if torch.is_tensor(value) else value
        if self._scaler is None:
            self._function(optimizer)
        else:
            self._scaler.get().step(optimizer)

    def record(self, step: Linking, *values: Any) -> None:  # type: ignore[override]
        shadow, host = step.shadow(self._optimizer), step.memory.host
        if any(isinstance(operation, SchedulerStep) for operation in step.afterwards):
            raise Untraceable("an optimizer steps after a scheduler")
        for (group, key), value in zip(self._settings, values, strict=True):
            is_open = isinstance(value, Ref)
            number = DeviceNumber(step.recorder.tensor(value)) if is_open else value
            shadow.set_setting(group, key, number)
        code = Code(self._function, type(shadow.optimizer))
        for read in code.reads:
            host.pin(host.apply(read))

        def run() -> None:
            with (
                one_of_each_kind(shadow.optimizer, step.recorder)
                if is_torchs(shadow.optimizer) and not code.reads
                else contextlib.nullcontext(),
                self._modes.restored(),
                code.watched(),
                step.recorder.recording(),
            ):
                if shadow.step(self._function) is not None:
                    raise Untraceable("its step returns a value")

        if self._scaler is None:
            return step.step(self._optimizer, run, None)
        overflows = step.overflows.setdefault(self._scaler, {})
        if self._optimizer not in overflows:
            Unscale(self._scaler, self._optimizer).record(step)
        return step.step(self._optimizer, run, overflows[self._optimizer]._ref)


def _scaler_state(step: Linking, held: HeldScaler) -> list[Any]:
    scaler, (scale, tracker, *settings) = held.get(), step.reading.spans[held]
    if not scaler._enabled or scaler._scale is None or scaler._per_optimizer_states:
        raise Untraceable("its gradient scaler is in the middle of a step")
    host = step.memory.host
    tensors = (step.recorder.tensor(step.memory.leaf(k)) for k in (scale, tracker))
    return [*tensors, *(from_term(host, host.leaf(k)) for k in settings)]


class Unscale(Operation):
    def __call__(self) -> None:
        scaler, optimizer = (held.get() for held in self.objects)
        scaler.unscale_(optimizer)

    def record(self, step: Linking) -> None:  # type: ignore[override]
        scaler: Any
        optimizer: Any
        scaler, optimizer = self.objects
        scale, *_ = _scaler_state(step, scaler)
        overflows, parameters = (
            step.overflows.setdefault(scaler, {}),
            parameters_of(step, optimizer),
        )
        gradients = [p.grad for p in parameters if p.grad is not None]
        if optimizer in overflows or any(g.dtype == torch.float16 for g in gradients):
            raise Untraceable("torch refuses to unscale these gradients")
        with step.recorder.recording():
            inverse = scale.double().reciprocal().float()
            # Times zero, what is not finite gives NaN, and nothing else can make the sum overflow.
            sums = [(g * 0).sum(dtype=torch.float32).to(scale.device) for g in gradients]
            overflows[optimizer] = torch.stack(sums).sum().isnan()
            for gradient in gradients:
                gradient.mul_(inverse.to(gradient.device))


class UpdateScale(Operation):
    def __call__(self) -> None:
        self.objects[0].get().update()

    def record(self, step: Linking) -> None:  # type: ignore[override]
        scaler: Any = self.objects[0]
        scale, tracker, growth, backoff, interval = _scaler_state(step, scaler)
        overflows: list[Traced] = list(step.overflows.pop(scaler, {}).values())
        with step.recorder.recording():
            overflow = torch.stack(list(overflows)).any()
            successes = tracker + 1
            is_due = successes == interval
            grown = (scale.double() * growth).float()
            grown = torch.where(is_due & grown.isfinite(), grown, scale)
            scale.copy_(torch.where(overflow, (scale.double() * backoff).float(), grown))
            tracker.copy_(torch.where(overflow | is_due, 0, successes))


class SchedulerStep(Operation):
    """It only changes settings on the host, so it is called once the program has been queued."""

    can_overtake = True

    def __call__(self) -> None:
        self.objects[0].get().step()

    def record(self, step: Linking) -> None:  # type: ignore[override]
        step.afterwards.append(self)


def unhooked_step(optimizer: Any) -> Any:
    """The method that torch has wrapped in a function that runs the optimizer's hooks."""
    step = inspect.getattr_static(type(optimizer), "step")
    return step.__wrapped__ if getattr(step, "hooked", False) else None
