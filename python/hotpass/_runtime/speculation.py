"""Starts a GPU on a call's graph before Dynamo's guards have chosen that graph.

Guards take a millisecond or more, in which a GPU that the last step has waited for is idle. So a
call whose arguments look like an earlier call's first runs the speculative prefix of the program
that ran then (`src/program/speculation.h`). If Dynamo then calls the same program on the same
tensors, with no code of the user's in between, the run goes on from there. Otherwise it is dropped.

A wrong prediction thus costs time and changes no result.
"""

import gc
import itertools
import operator
import sys
import threading
import types
import weakref
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _DisableAutocast

from hotpass import _core
from hotpass._compat.frames import never_a_frame

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLAGS = (bool, int, str, type(None))
_MOST_SIGNATURES = 1024
_LONGEST_CONTAINER = 32
_MOST_VALUES = 256
_OWN_GETTERS = (types.GetSetDescriptorType, types.MemberDescriptorType)  # Python's
_HOLDS_NO_BATCH = (torch.Tensor, torch.nn.Module, type, types.ModuleType)
_SIGHTINGS = 2  # of a signature, before its first prediction
_BACK_OFF = 4  # what a wrong prediction multiplies that number by
_LONGEST_WAIT = 1024
_HITS_TO_FORGIVE = 64


class _Prediction:
    """The program that a call has run, and where the inputs of its prefix came from."""

    def __init__(
        self, runner: _core.Runner, inputs: Sequence[Any], keeps: bool, given: Sequence[Any]
    ) -> None:
        self.runner, self.keeps = weakref.ref(runner), keeps
        device = runner.speculative_draws
        self.generator = None if device is None else _generator(device)
        self._arguments: list[tuple[int, int]] = []
        self._state: list[tuple[int, weakref.ref[torch.Tensor]]] = []
        self._numbers: list[tuple[int, Any]] = []
        self._is_tensor, self._is_unread = [False] * len(inputs), [True] * len(inputs)
        places = {id(tensor): place for place, tensor in enumerate(given)}
        for position in filter(len(inputs).__gt__, runner.speculative_inputs):
            value = inputs[position]
            number = None if id(value) in places else _copy_of_number(value)
            if id(value) in places:
                self._arguments.append((position, places[id(value)]))
            elif number is not None:
                self._numbers.append((position, number))
            elif isinstance(value, torch.Tensor):
                self._state.append((position, weakref.ref(value)))
            self._is_tensor[position], self._is_unread[position] = number is None, False

    def inputs(self, given: Sequence[Any]) -> list[Any]:
        """With None for those that the prefix does not need."""
        inputs: list[Any] = [None] * len(self._is_unread)
        for position, place in self._arguments:
            inputs[position] = given[place]
        for position, tensor in self._state:
            inputs[position] = tensor()
        for position, number in self._numbers:
            inputs[position] = number
        return inputs

    def has_come_true(self, predicted: Sequence[Any], inputs: Sequence[Any]) -> bool:
        tensors = (itertools.compress(each, self._is_tensor) for each in (predicted, inputs))
        return all(map(operator.is_, *tensors)) and all(
            _spell(inputs[position]) == _spell(number) for position, number in self._numbers
        )

    def unread(self, inputs: Sequence[Any]) -> list[Any]:
        return list(itertools.compress(inputs, self._is_unread))


@dataclass(slots=True)
class _Record:
    """What has become of the calls that have one signature."""

    prediction: _Prediction | None = None
    calls: int = 0  # since the last wrong prediction
    wait: int = _SIGHTINGS  # how many of those it takes to predict again

    def note_miss(self) -> None:
        is_rare = self.calls > self.wait + _HITS_TO_FORGIVE
        self.wait = _SIGHTINGS if is_rare else min(self.wait * _BACK_OFF, _LONGEST_WAIT)
        self.prediction, self.calls = None, 0


class _SpeculativeRun:
    """Until it is confirmed, it has drawn no random number."""

    def __init__(self, prediction: _Prediction, given: Sequence[Any]) -> None:
        self._prediction, self._inputs = prediction, prediction.inputs(given)
        runner, generator = prediction.runner(), prediction.generator
        if runner is None:
            raise ReferenceError("the graph has been freed")
        self._runner = runner
        if generator is not None:
            self._before = generator.get_state()
        try:
            with torch.no_grad(), _DisableAutocast():
                self.run = runner.speculate(self._inputs, prediction.keeps)
        finally:
            if generator is not None:
                self._after = generator.get_state()
                generator.set_state(self._before)

    def confirm(self, runner: _core.Runner, args: list[Any], keeps: bool) -> _core.Run | None:
        """The run, if it is the one that these would start. It then empties `args`."""
        prediction, generator = self._prediction, self._prediction.generator
        if self.run is None or runner is not self._runner or keeps != prediction.keeps:
            return None
        if not prediction.has_come_true(self._inputs, args):
            return None
        if generator is not None and not torch.equal(generator.get_state(), self._before):
            return None  # Another thread has drawn from it.
        self.run.confirm(prediction.unread(args))
        args.clear()
        if generator is not None:
            generator.set_state(self._after)
        return self.run


class _Call:
    """One call of a compiled function, until it reaches its first graph."""

    def __init__(
        self, record: _Record, given: list[Any], code: types.CodeType, caller: int
    ) -> None:
        self.code, self.caller = code, caller  # what Dynamo starts from, and the frame that asks it
        self._record, self._given = record, given
        self._ahead: _SpeculativeRun | None = None

    def speculate(self, prediction: _Prediction) -> None:
        try:
            self._ahead = _SpeculativeRun(prediction, self._given)
        except Exception:  # If it is the call's own fault, that raises it again.
            self._record.note_miss()

    def start(self, runner: _core.Runner, args: list[Any], keeps: bool) -> _core.Run:
        record = self._record
        if self._ahead is not None and (run := self._ahead.confirm(runner, args, keeps)):
            return run
        self.abandon()
        if record.prediction is None and record.calls >= record.wait:
            if runner.speculative_inputs:
                record.prediction = _Prediction(runner, args, keeps, self._given)
            else:
                record.note_miss()
        return runner.start(args, keeps=keeps)

    def abandon(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead.run is not None:
            self._record.note_miss()


class _Current(threading.local):
    waiting: _Call | None = None  # for Dynamo to choose
    chosen: _Call | None = None  # whose first graph has been called


_current = _Current()


class Speculator:
    """Predicts the calls of one compiled function, which Dynamo starts from as `function`."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._owner = getattr(function, "__self__", None)
        self._records: dict[tuple[Any, ...], _Record] = {}

    @torch.compiler.disable
    def begin(self, args: Sequence[Any], kwargs: dict[str, Any], caller: int) -> None:
        """`caller` is the `id` of the frame that calls Dynamo next. It must call `abandon` last."""
        abandon()
        if torch._C._len_torch_dispatch_stack():  # a mode would see the work
            return
        given: list[Any] = []
        training = isinstance(self._owner, torch.nn.Module) and self._owner.training
        signature = [training, torch.is_grad_enabled(), torch.is_autocast_enabled(), *kwargs]
        try:
            _describe((*args, *kwargs.values()), signature, given)
        except RuntimeError:  # a nested tensor has no shape
            return
        if not all(tensor.is_leaf for tensor in given):  # the step is under way
            return
        if (record := self._records.get(key := tuple(signature))) is None:
            if len(self._records) >= _MOST_SIGNATURES:
                self._records.clear()
            record = self._records[key] = _Record()
        record.calls += 1
        call = _current.waiting = _Call(record, given, self._function.__code__, caller)
        if (prediction := record.prediction) is not None:
            call.speculate(prediction)


@never_a_frame
def abandon() -> None:
    """Drops this thread's speculative run, if it has one."""
    if (call := _current.waiting or _current.chosen) is not None:
        _current.waiting = _current.chosen = None
        _abandon(call)


_abandon = torch.compiler.disable(_Call.abandon)


def confirming(graph: Callable[..., Any], code: types.CodeType | None) -> Callable[..., Any]:
    """Wraps the graph that Dynamo has made of `code`. Its frame calls that before all else."""

    def confirmed(*args: Any) -> Any:
        call = _current.waiting
        if call is not None and call.code is code and _is_first_frame(call.caller):
            _current.waiting, _current.chosen = None, call
        else:
            abandon()
        return graph(*args)

    return confirmed


def start_forward(runner: _core.Runner, args: list[Any], keeps: bool) -> _core.Run:
    """Empties `args`. The run goes on from this call's speculative one, if it can."""
    call, _current.chosen = _current.chosen, None
    return runner.start(args, keeps=keeps) if call is None else call.start(runner, args, keeps)


def _is_first_frame(caller: int) -> bool:
    """Whether only Dynamo and the frame of the graph stand between `caller` and `confirmed`.

    With any more, code of the user's has run, and may have written into an input.
    """
    frame: types.FrameType | None = sys._getframe(2)
    others = 0
    while frame is not None and id(frame) != caller and others < 2:
        others += frame.f_globals.get("__name__") != "torch._dynamo.eval_frame"
        frame = frame.f_back
    return others == 1 and frame is not None


def _describe(arguments: Iterable[Any], signature: list[Any], tensors: list[Any]) -> None:
    """Adds to `signature` what may choose the graph or its sizes, and collects the tensors.

    Those may be in any object, as in a `BlockMask` and the closure of its `mask_mod`. An object's
    numbers are left out, since they are often counters that no graph depends on.
    """
    pending = [(value, False) for value in arguments]
    opened: set[int] = set()
    for value, is_in_object in itertools.islice(pending, _MOST_VALUES):
        kind = type(value)
        if kind in _PLAIN:
            signature.append((value.shape, value.dtype, value.requires_grad))
            tensors.append(value)
        elif kind in _FLAGS:
            signature += () if is_in_object else (value,)
        elif id(value) not in opened:
            opened.add(id(value))
            is_in_object |= not issubclass(kind, (dict, tuple, list, UserDict))
            members = itertools.islice(_members(value, kind), _LONGEST_CONTAINER)
            pending += zip(members, itertools.repeat(is_in_object))


def _members(value: Any, kind: type) -> Iterable[Any]:
    """Runs no method that a subclass may have replaced."""
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, (tuple, list)):
        return (tuple if issubclass(kind, tuple) else list).__iter__(value)
    if kind is types.FunctionType:
        return gc.get_referents(*value.__closure__ or ())  # what the cells hold, if anything
    getter = next((vars(c)["__dict__"] for c in kind.__mro__ if "__dict__" in vars(c)), None)
    if isinstance(getter, _OWN_GETTERS) and not issubclass(kind, _HOLDS_NO_BATCH):
        return dict.values(getter.__get__(value))
    return ()


def _copy_of_number(value: Any) -> Any:
    """None unless it is a number, or a tensor such as Dynamo makes of a float at each call."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if value.is_cpu and value.dim() == 0 else None
    return value if isinstance(value, (int, float)) else None


def _spell(number: Any) -> str:
    """Unlike `==`, this tells -0.0 from 0.0."""
    return repr(number.item() if isinstance(number, torch.Tensor) else number)


def _generator(device: int) -> torch.Generator:
    return torch.default_generator if device < 0 else torch.cuda.default_generators[device]
