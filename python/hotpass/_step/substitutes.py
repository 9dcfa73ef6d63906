"""Versions of Python's own functions that take recording numbers without asking for their values.

They are put in place while an update is recorded. On any other arguments they do what the originals
do, so another thread that meets one is none the worse.
"""

import builtins
import contextlib
import dis
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotpass._step.numbers import Number, apply
from hotpass._step.tensors import Traced

_ON_DEVICE = ("sqrt", "exp", "expm1", "log1p", "sin", "cos", "tanh", "pow")
_ABSENT = object()


def _recording(function: Any, on_device: Callable[..., Any] | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        are_scalars = all(
            isinstance(x, (Number, int, float)) or (type(x) is Traced and x.numel() == 1)
            for x in args
        )
        if kwargs or not are_scalars or not any(isinstance(x, (Number, Traced)) for x in args):
            return function(*args, **kwargs)
        return apply(function, on_device, *(x.item() if type(x) is Traced else x for x in args))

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


def _extreme(function: Any, replaces: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Among tensors alone, the winner has to be a tensor."""
    of_numbers, of_tensors = _recording(function, _choosing(replaces)), _choosing(replaces)

    def call(*args: Any, **kwargs: Any) -> Any:
        are_tensors = len(args) > 1 and all(type(x) is Traced and x.ndim == 0 for x in args)
        return of_tensors(*args) if are_tensors and not kwargs else of_numbers(*args, **kwargs)

    return call


def _class_like(real: type, call: Callable[..., Any]) -> type:
    """It passes for `real` in `isinstance` and `==`."""
    methods = {
        "__instancecheck__": lambda _, value: isinstance(value, real),
        "__call__": lambda _, *args, **kwargs: call(*args, **kwargs),
        "__eq__": lambda own, other: other is own or other is real,
        "__hash__": lambda _: hash(real),
    }
    return type("Like", (type,), methods)(real.__name__, (), {})  # type: ignore[no-any-return]


def _type_of(*args: Any) -> Any:
    if len(args) == 1 and type(args[0]) is Traced:
        return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else torch.Tensor
    kind = args[0].__class__ if isinstance(args[0], (Number, int, float)) else type(*args)
    return {float: _CLASSES["float"], int: _CLASSES["int"]}.get(kind, kind)


_MATH = {
    value: _recording(value, getattr(torch, name) if name in _ON_DEVICE else None)
    for name, value in vars(math).items()
    if isinstance(value, types.BuiltinFunctionType)
}
_FUNCTIONS: dict[int, Any] = {
    **{id(function): substitute for function, substitute in _MATH.items()},
    id(math): types.SimpleNamespace(
        **{name: _MATH.get(x, x) for name, x in vars(math).items() if not name.startswith("_")}
    ),
    id(max): _extreme(max, operator.gt),
    id(min): _extreme(min, operator.lt),
}
# No other object can do all that these classes do, so only the optimizer's functions get them.
_CLASSES = {
    "float": _class_like(float, _recording(float, lambda x: x)),
    "int": _class_like(int, _recording(int, None)),
    "type": _class_like(type, _type_of),
}


class Substitutes:
    def __init__(self) -> None:
        # Eager's path is the one to record, also while Dynamo waits for the result.
        self._names: list[tuple[dict[str, Any], str, Any]] = [
            (vars(torch.compiler), "is_compiling", bool)
        ]
        self._namespaces: set[int] = set()
        self._private: dict[types.FunctionType, set[str]] = {}

    def add(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        self._names.append((namespace, name, value))

    def add_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces.add(id(namespace))
            for name, value in ({"max": builtins.max, "min": builtins.min} | namespace).items():
                if id(value) in _FUNCTIONS:
                    self.add(namespace, name, _FUNCTIONS[id(value)])

    def add_function(self, function: types.FunctionType) -> None:
        self.add_namespace(function.__globals__)
        if not _CLASSES.keys() & function.__globals__.keys():
            for name, value in _CLASSES.items():
                self.add_private(function, name, value)

    def add_private(self, function: types.FunctionType, name: str, value: Any) -> None:
        """Only `function` finds `value` under this global name."""
        self._private.setdefault(function, set()).add(name)
        self.add(function.__globals__, f"hotpass {name}", value)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as at_end:
            for namespace, name, value in self._names:
                at_end.callback(_restore, namespace, name, namespace.get(name, _ABSENT))
                namespace[name] = value
            for function, names in self._private.items():
                at_end.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _with_private(function.__code__, names)
            yield


def _restore(namespace: dict[str, Any], name: str, value: Any) -> None:
    namespace[name] = value
    if value is _ABSENT:
        del namespace[name]


def _with_private(code: types.CodeType, private: set[str]) -> types.CodeType:
    """Has the code look up the global "hotpass float" for `float`, and so on."""
    names, text = list(code.co_names), bytearray(code.co_code)
    shift = int(sys.version_info >= (3, 11))  # the lowest bit is then a flag
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in private:
            if (name := f"hotpass {instruction.argval}") not in names:
                names.append(name)
            flag = text[instruction.offset + 1] & shift
            text[instruction.offset + 1] = names.index(name) << shift | flag
    inner = (
        _with_private(x, private) if isinstance(x, types.CodeType) else x for x in code.co_consts
    )
    return code.replace(co_code=bytes(text), co_names=tuple(names), co_consts=tuple(inner))
