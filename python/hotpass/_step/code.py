"""Proves that an optimizer's code computes only from its own attributes and from tensors.

A recording is replayed for as long as those are the same, so nothing else may steer the code, and
the code may change nothing else. Torch's own optimizers are trusted. In any other, each global or
enclosed name must be a constant, which is then checked at each call, or one of the functions below.
"""

import builtins
import contextlib
import dis
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotpass._lowering.stock_torch import is_stock
from hotpass._step.host import Untraceable
from hotpass._step.numbers import substitutes

_BUILT_IN = """abs all any bool dict enumerate filter float frozenset getattr hasattr int isinstance
    iter len list map max min next pow range reversed round set slice sorted sum super tuple zip"""
_PURE = {id(getattr(builtins, name)) for name in _BUILT_IN.split()}
_PURE |= set(map(id, (torch, math, torch.compiler.is_compiling, torch.jit.is_scripting)))
_PURE_MODULES = (
    *("math", "_operator", "itertools", "collections", "typing"),
    *("torch", "torch._C._linalg", "torch._C._nn", "torch._C._special", "torch._C._fft"),
    *("torch.functional", "torch.nn.functional", "torch.nn.parameter", "torch.nn.utils.clip_grad"),
    *("torch.autograd.grad_mode", "torch.utils._foreach_utils"),
)
_EFFECTS = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_HANDLERS = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")  # would hide a failure to record
_ABSENT = object()


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    kinds = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)
    return isinstance(value, kinds)


class Code:
    """The code that a function may reach, as a method of the class `owner`."""

    def __init__(self, function: Any, owner: type) -> None:
        self.reads: list[Callable[[], Any]] = []  # each gives a value that the code depends on
        self.reads_constants = False
        self._owner = owner
        self._seen: set[Any] = set()
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._compiled: list[tuple[dict[str, Any], str, Any]] = []
        self._function(function)

    @contextlib.contextmanager
    def with_substitutes(self) -> Iterator[None]:
        """Has its modules use functions that take our numbers. They act as usual on all others."""
        changes = [(n, *item) for n in self._namespaces.values() for item in substitutes(n).items()]
        # Eager's path is the one to record, also while Dynamo waits for the result.
        changes += [*self._compiled, (vars(torch.compiler), "is_compiling", bool)]
        before = [namespace.get(name, _ABSENT) for namespace, name, _ in changes]
        try:
            for namespace, name, value in changes:
                namespace[name] = value
            yield
        finally:
            for (namespace, name, _), value in zip(changes[::-1], before[::-1], strict=True):
                namespace[name] = value
                if value is _ABSENT:
                    del namespace[name]

    def _function(self, function: Any) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        code = function.__code__
        if function.__globals__.get("__name__", "").startswith("torch.optim."):
            self._namespaces[id(function.__globals__)] = function.__globals__
        if code.co_filename.startswith(torch.__path__[0]):
            self._attributes(code)
            if hasattr(function, "__wrapped__"):
                self._function(function.__wrapped__)
            return
        self._namespaces[id(function.__globals__)] = function.__globals__
        self.reads.append(functools.partial(getattr, function, "__code__"))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(default, f"a default of {function.__name__}")
        self._body(
            code, function, dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        )

    def _body(self, code: types.CodeType, function: Any, cells: dict[str, Any]) -> None:
        self._attributes(code)
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        for k, instruction in enumerate(instructions):
            name, kind = instruction.argval, instruction.opname
            if kind in (*_EFFECTS, *_HANDLERS) or (kind == "STORE_DEREF" and name in cells):
                raise Untraceable(f"{code.co_name} has a side effect, or catches an exception")
            if kind == "LOAD_GLOBAL":
                read = functools.partial(_global, function.__globals__, name)
                if (inner := _eager_form(read())) is not None:
                    self._compiled.append((function.__globals__, name, inner))
                    self.reads.append(read)
                    self._function(inner)
                    continue
            elif kind == "LOAD_DEREF" and name in cells:
                read = functools.partial(getattr, cells[name], "cell_contents")
            else:
                continue
            self._follow(read, name, instructions[k + 1 :])
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                enclosed = {name: cells[name] for name in inner.co_freevars if name in cells}
                self._body(inner, function, enclosed)

    def _follow(self, read: Callable[[], Any], name: str, rest: list[dis.Instruction]) -> None:
        """Goes on through the attributes that are read at once, as in `config.rate`."""
        for instruction in rest:
            value = read()
            is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if not is_attribute or is_constant(value) or isinstance(value, torch.Tensor):
                break
            if hasattr(inspect.getattr_static(value, instruction.argval, None), "__set__"):
                break  # a property, which may do anything
            read = functools.partial(_attribute, read, instruction.argval)
            name = f"{name}.{instruction.argval}"
        if self._value(read(), name) and name not in self._seen:
            self.reads.append(read)

    def _value(self, value: Any, name: str) -> bool:
        """Gives whether it is the user's, and so may change."""
        if is_constant(value):
            self.reads_constants = self.reads_constants or not name.startswith(("torch.", "math."))
            return True
        module = getattr(getattr(value, "__objclass__", value), "__module__", None) or ""
        is_class = isinstance(value, type)
        if id(value) in _PURE or value is _ABSENT or (is_class and issubclass(value, Exception)):
            return False
        if isinstance(value, types.FunctionType) and not is_stock(value):
            self._function(value)
            return True
        if is_class and value in self._owner.__mro__:
            return False
        if module.startswith("torch.optim.") and isinstance(value, types.FunctionType):
            self._function(value)
            return False
        is_public = module in _PURE_MODULES or (
            is_class and module in ("torch._C", "torch._tensor")
        )
        if callable(value) and is_public:
            return False
        raise Untraceable(f"it uses {name}, which may do anything")

    def _attributes(self, code: types.CodeType) -> None:
        """Any name in the code may be that of a method or a constant of the optimizer's class."""
        for name in (*code.co_names, *(x for x in code.co_consts if isinstance(x, str))):
            for base in self._owner.__mro__[:-1]:
                if name not in vars(base) or (base, name) in self._seen:
                    continue
                self._seen.add((base, name))
                value = vars(base)[name]
                inner = getattr(value, "__func__", None) or getattr(value, "fget", value)
                is_own = not base.__module__.startswith("torch.")
                if is_own and name != "step":  # which torch wraps when it makes an instance
                    self.reads.append(functools.partial(vars(base).get, name))
                if isinstance(inner, types.FunctionType):
                    self._function(inner)
                elif is_own and not name.startswith("__"):
                    self._value(value, f"{base.__name__}.{name}")


def _global(namespace: dict[str, Any], name: str) -> Any:
    return namespace.get(name, vars(builtins).get(name, _ABSENT))


def _attribute(read: Callable[[], Any], name: str) -> Any:
    return getattr(read(), name, _ABSENT)


def _eager_form(value: Any) -> Any:
    """The function behind a compiled one."""
    is_compiled = isinstance(value, types.FunctionType) and (
        hasattr(value, "_torchdynamo_orig_callable") or hasattr(value, "_hotpass_history")
    )
    inner = getattr(value, "__wrapped__", None) if is_compiled else None
    return inner if isinstance(inner, types.FunctionType) else None
