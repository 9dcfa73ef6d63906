"""Python numbers that record what is computed from them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotpass._step.host import HostProgram, Term, Untraceable

_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_PARTIAL_FUNCTIONS = (
    *(operator.pow, math.pow, math.sqrt, math.exp, math.expm1, math.log1p, math.sin, math.cos),
)


class Number:
    """Passes for a float or an int. Torch's argument parser lets it through to our mode."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise Untraceable("a setting is used after the step that it belongs to")

    def concrete(self) -> Any:
        raise Untraceable("it uses the value of a tensor in Python")

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self.concrete())

    def __int__(self) -> int:
        return int(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __repr__(self) -> str:
        return repr(self.concrete())


class HostNumber(Number):
    """One that the host knows before the program starts."""

    __slots__ = ("host", "term")

    def __init__(self, host: HostProgram, term: Term) -> None:
        self.host, self.term = host, term

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.term.value)

    def concrete(self) -> Any:
        return self.host.pin(self.term)


class HostInteger(HostNumber):
    __slots__ = ()

    def __index__(self) -> int:
        return int(self.concrete())


class DeviceNumber(Number):
    """One that the program computes, as `norm.item()` is. It stays a float64 tensor."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


def from_term(host: HostProgram, term: Term) -> Any:
    """What stands for a term in the user's code. Only floats and ints stay open."""
    if isinstance(term.value, float):
        return HostNumber(host, term)
    return HostInteger(host, term) if type(term.value) is int else host.pin(term)


def apply(on_host: Callable[..., Any], on_device: Callable[..., Any] | None, *args: Any) -> Any:
    """A function of numbers, of which at least one records."""
    if any(isinstance(x, DeviceNumber) for x in args):
        if on_device is None:
            raise Untraceable("it branches on the value of a tensor")
        result = on_device(*(getattr(x, "tensor", x) for x in args))
        return DeviceNumber(_checked(on_host, args, result))
    host = next((x.host for x in args if isinstance(x, HostNumber)), None)
    if host is None:  # `item` of a bool on the host
        return on_host(*args)
    return from_term(host, host.apply(on_host, *(getattr(x, "term", x) for x in args)))


def _checked(function: Callable[..., Any], args: Sequence[Any], result: Tensor) -> Tensor:
    """Python raises in some cases where a tensor takes infinity or NaN."""
    if function in _DIVISIONS:
        if not isinstance(args[1], DeviceNumber):
            function(1.0, 1.0 if args[1] else 0.0)
            return result
        return _required(args[1].tensor != 0, "ZeroDivisionError: float division by zero", result)
    if function not in _PARTIAL_FUNCTIONS:
        return result
    is_fine = result.isfinite()
    for x in (x.tensor for x in args if isinstance(x, DeviceNumber)):
        is_fine = is_fine | x.isnan() | (x.isinf() & result.isinf())
    return _required(is_fine, f"math domain or range error in {function.__name__}", result)


def _required(holds: Tensor, problem: str, result: Tensor) -> Tensor:
    return torch.ops.aten._functional_assert_async.msg(holds, problem, result)  # type: ignore[no-any-return]


def _define(name: str, *, on_device: bool) -> None:
    function = getattr(operator, f"__{name}__", None) or getattr(math, name, round)
    device = function if on_device else None

    def method(*args: Any) -> Any:
        are_numbers = all(isinstance(x, (Number, int, float)) for x in args)
        return apply(function, device, *args) if are_numbers else NotImplemented

    setattr(Number, f"__{name}__", method)
    if hasattr(float, f"__r{name}__"):
        setattr(Number, f"__r{name}__", lambda self, other: method(other, self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"):
    _define(_name, on_device=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round"):
    _define(_name, on_device=False)
