"""Python numbers that record what is computed from them."""

import builtins
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from hotpass._step.host import HostProgram, Term, Untraceable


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

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


def from_term(host: HostProgram, term: Term) -> Any:
    """What stands for a term in the user's code. Only floats and ints stay open."""
    if isinstance(term.value, float):
        return HostNumber(host, term)
    return HostInteger(host, term) if type(term.value) is int else host.pin(term)


def _apply(on_host: Callable[..., Any], on_device: Callable[..., Any] | None, *args: Any) -> Any:
    if any(isinstance(x, DeviceNumber) for x in args):
        if on_device is None:
            raise Untraceable("it branches on the value of a tensor")
        return DeviceNumber(on_device(*(getattr(x, "tensor", x) for x in args)))
    host = next(x.host for x in args if isinstance(x, HostNumber))
    return from_term(host, host.apply(on_host, *(getattr(x, "term", x) for x in args)))


def _define(name: str, *, on_device: bool) -> None:
    function = getattr(operator, f"__{name}__", None) or getattr(math, name, round)
    device = function if on_device else None

    def method(*args: Any) -> Any:
        are_numbers = all(isinstance(x, (Number, int, float)) for x in args)
        return _apply(function, device, *args) if are_numbers else NotImplemented

    setattr(Number, f"__{name}__", method)
    if hasattr(float, f"__r{name}__"):
        setattr(Number, f"__r{name}__", lambda self, other: method(other, self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"):
    _define(_name, on_device=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round"):
    _define(_name, on_device=False)


def _recording(function: Any, on_device: Callable[..., Any] | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_open = any(isinstance(x, Number) for x in args)
        if kwargs or not is_open or not all(isinstance(x, (Number, int, float)) for x in args):
            return function(*args, **kwargs)
        return _apply(function, on_device, *args)

    return call


def _choosing(replaces: Callable[[Any, Any], Any]) -> Callable[..., torch.Tensor]:
    """Python's `max` or `min` on tensors. It keeps the earlier argument unless a later one wins."""

    def choose(chosen: Any, *others: Any) -> torch.Tensor:
        like = next(x for x in (chosen, *others) if isinstance(x, torch.Tensor))
        chosen = chosen if isinstance(chosen, torch.Tensor) else torch.full_like(like, chosen)
        for other in others:
            chosen = torch.where(replaces(other, chosen), other, chosen)
        return chosen  # type: ignore[no-any-return]

    return choose


class _FloatType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, float)

    def __call__(cls, value: Any = 0.0) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.item()
        return _recording(float, lambda x: x)(value)


_ON_DEVICE = ("sqrt", "exp", "expm1", "log1p", "sin", "cos", "tanh", "pow")
_MATH = {
    value: _recording(value, getattr(torch, name) if name in _ON_DEVICE else None)
    for name, value in vars(math).items()
    if isinstance(value, types.BuiltinFunctionType)
}
_SUBSTITUTES: dict[int, Any] = {
    **{id(function): substitute for function, substitute in _MATH.items()},
    id(math): types.SimpleNamespace(
        **{name: _MATH.get(x, x) for name, x in vars(math).items() if not name.startswith("_")}
    ),
    id(max): _recording(max, _choosing(operator.gt)),
    id(min): _recording(min, _choosing(operator.lt)),
    id(float): _FloatType("float", (), {}),
}


def substitutes(namespace: dict[str, Any]) -> dict[str, Any]:
    """Functions written in C would ask a number for its value. These versions of them do not."""
    visible = {name: getattr(builtins, name) for name in ("max", "min", "float")} | namespace
    return {name: _SUBSTITUTES[id(x)] for name, x in visible.items() if id(x) in _SUBSTITUTES}
