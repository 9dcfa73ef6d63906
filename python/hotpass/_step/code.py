"""Proves that an optimizer's code computes only from its own attributes and from tensors.

A recording is replayed for as long as those are the same, so nothing else may steer the code, and
the code may change nothing else. Torch's own optimizers are trusted. In any other, each global or
enclosed name must be a constant or a global table of constants, which is then checked at each
call, or one of the functions below. A line with any other name is forbidden: if the step reaches
it, it is not recorded.
"""

import builtins
import contextlib
import copy
import dis
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotpass._lowering.stock_torch import is_stock
from hotpass._step.host import Untraceable
from hotpass._step.substitutes import Substitutes
from hotpass._support.bytecode import begins_except, instructions_of

_BUILT_IN = """abs all any bool bytes dict divmod enumerate filter float frozenset getattr hasattr
    int isinstance iter len list map max min next pow range reversed round set slice sorted str sum
    super tuple type zip"""
_PURE = {id(getattr(builtins, name)) for name in _BUILT_IN.split()}
_PURE |= set(map(id, (math, torch, torch.compiler, torch.compiler.is_compiling)))
_PURE |= set(map(id, (torch.jit.is_scripting, torch.device, torch.dtype)))
_PURE_MODULES = (
    *("math", "_operator", "itertools", "collections", "collections.abc", "numbers", "typing"),
    *("torch", "torch._C._linalg", "torch._C._nn", "torch._C._special", "torch._C._fft"),
    *("torch.functional", "torch.nn.functional", "torch.nn.parameter", "torch.nn.utils.clip_grad"),
    *("torch.autograd.grad_mode", "torch.utils._foreach_utils"),
)
_EFFECTS = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_LONGEST_TABLE = 64
_ABSENT = object()


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    kinds = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)
    return isinstance(value, kinds)


def _is_table(value: Any, depth: int = 0) -> bool:
    """Whether it is a small dict, list or tuple of constants and of further tables."""
    if type(value) not in (dict, list, tuple) or len(value) > _LONGEST_TABLE or depth > 3:
        return False
    members = (*value, *value.values()) if type(value) is dict else value
    return all(is_constant(x) or _is_table(x, depth + 1) for x in members)


def _contents(read: Callable[[], Any]) -> str | None:
    table = read()
    return repr(table) if _is_table(table) else None


def is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


class Code:
    """The code that a function may reach, as a method of the class `owner`."""

    def __init__(self, function: Any, owner: type) -> None:
        self.reads: list[Callable[[], Any]] = []  # each gives a value that the code depends on
        self.reads_constants = False
        self._owner = owner
        self._seen: set[Any] = set()
        self._substitutes = Substitutes()
        self._tables: dict[int, tuple[Any, str]] = {}  # the copy that the code gets, and its repr
        self._forbidden: dict[str, dict[int | None, str]] = {}  # by file and line, with the reason
        self._function(function)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """For as long as the code is recorded."""

        def on_call(frame: types.FrameType, *_: Any) -> Any:
            return on_line if frame.f_code.co_filename in self._forbidden else None

        def on_line(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "line" and (
                why := self._forbidden[frame.f_code.co_filename].get(frame.f_lineno)
            ):
                raise Untraceable(why)
            return on_line

        outer = sys.gettrace()
        with self._substitutes.in_place(), self._attributes_kept():
            try:
                sys.settrace(on_call if self._forbidden else outer)
                yield
            finally:
                sys.settrace(outer)
        if any(not _is_table(own) or repr(own) != was for own, was in self._tables.values()):
            raise Untraceable("it changes a global dict or list")

    @contextlib.contextmanager
    def _attributes_kept(self) -> Iterator[None]:
        """Classes and functions have no shadow, so a store into one is taken back and refused."""
        functions = (x for x in self._seen if isinstance(x, types.FunctionType))
        owners: list[Any] = [*self._owner.__mro__[:-1], *functions]
        before = {owner: dict(vars(owner)) for owner in owners}
        try:
            yield
        finally:
            changed = [owner for owner, items in before.items() if _restore(owner, items)]
        if changed:
            raise Untraceable(f"it sets an attribute of {changed[0].__name__}")

    def _function(self, function: Any) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        code = function.__code__
        if code.co_filename.startswith(torch.__path__[0]):
            if function.__globals__["__name__"].startswith("torch.optim."):
                self._substitutes.add_namespace(function.__globals__)
            self._attributes(code)
            if hasattr(function, "__wrapped__"):
                self._function(function.__wrapped__)
            return
        self._substitutes.add_function(function)
        self.reads.append(functools.partial(getattr, function, "__code__"))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(default, f"a default of {function.__name__}")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._body(code, function, cells)

    def _body(self, code: types.CodeType, function: Any, cells: dict[str, Any]) -> None:
        namespace = function.__globals__
        self._attributes(code)
        instructions = instructions_of(code)
        for k, instruction in enumerate(instructions):
            name, kind = instruction.argval, instruction.opname
            try:
                stores = kind in _EFFECTS or (kind == "STORE_DEREF" and name in cells)
                if stores or begins_except(instructions, k):  # which would hide a failure to record
                    raise Untraceable(f"{code.co_name} has a side effect, or catches an exception")
                if kind == "LOAD_GLOBAL":
                    read = functools.partial(_global, namespace, name)
                    value = read()
                    if (inner := _eager_form(value)) is not None:
                        self._substitutes.add(namespace, name, inner)
                        self.reads.append(read)
                        self._function(inner)
                    elif not is_constant(value) and _is_table(value):
                        self._substitutes.add_private(function, name, self._copy_of(value))
                        self.reads.append(functools.partial(_contents, read))
                        self.reads_constants = True
                    else:
                        self._follow(read, name, instructions[k + 1 :])
                elif kind == "LOAD_DEREF" and name in cells:
                    read = functools.partial(_attribute, lambda c=cells[name]: c, "cell_contents")  # type: ignore[misc]
                    self._follow(read, name, instructions[k + 1 :])
            except Untraceable as obstacle:
                line = next(
                    n for start, end, n in code.co_lines() if start <= instruction.offset < end
                )
                self._forbidden.setdefault(code.co_filename, {})[line] = str(obstacle)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                enclosed = {name: cells[name] for name in inner.co_freevars if name in cells}
                self._body(inner, function, enclosed)

    def _copy_of(self, table: Any) -> Any:
        return self._tables.setdefault(id(table), (copy.deepcopy(table), repr(table)))[0]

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
        if self._value(read(), name):
            self.reads.append(read)

    def _value(self, value: Any, name: str) -> bool:
        """Gives whether it is the user's, and so may change."""
        if is_constant(value):
            is_own = not name.startswith(("torch.", "math."))
            self.reads_constants = self.reads_constants or is_own
            return is_own
        module = getattr(getattr(value, "__objclass__", value), "__module__", None) or ""
        is_class, is_function = isinstance(value, type), isinstance(value, types.FunctionType)
        if id(value) in _PURE or value is _ABSENT or (is_class and issubclass(value, Exception)):
            return False
        if is_class and issubclass(value, torch.Tensor) and module.startswith("torch."):
            return False  # for `isinstance`. An operator on such a tensor is not recorded
        if is_function and (not is_stock(value) or module.startswith("torch.optim.")):
            self._function(value)
            return True
        if (is_class and value in self._owner.__mro__) or (
            callable(value) and module in _PURE_MODULES
        ):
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


def _restore(owner: Any, items: dict[str, Any]) -> bool:
    """Gives whether there was anything to restore."""
    now = dict(vars(owner))
    names = [n for n in (*now, *items) if now.get(n, _ABSENT) is not items.get(n, _ABSENT)]
    for name in set(names):
        if name in items:
            setattr(owner, name, items[name])
        else:
            delattr(owner, name)
    return bool(names)


def _attribute(read: Callable[[], Any], name: str) -> Any:
    return getattr(read(), name, _ABSENT)


def _eager_form(value: Any) -> Any:
    """The function behind a compiled one."""
    is_compiled = isinstance(value, types.FunctionType) and (
        hasattr(value, "_torchdynamo_orig_callable") or hasattr(value, "_hotpass_history")
    )
    inner = getattr(value, "__wrapped__", None) if is_compiled else None
    return inner if isinstance(inner, types.FunctionType) else None
