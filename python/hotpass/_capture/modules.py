"""Compiles a module in place, by giving it a `forward` of its own.

This loads on any torch, so that a module whose compiling is off still runs, copies and pickles.
"""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hotpass._compat.frames import never_a_frame
from hotpass._compat.table import COMPILER
from hotpass._options import Settings
from hotpass._support.history import History


@dataclass
class _Family:
    """What a compiled module shares with its shallow copies, and with its later `forward`s."""

    history: History = field(default_factory=History)
    # Compiled code lives on these. It must outlast replicas, which are made anew for each step.
    codes: set[types.CodeType] = field(default_factory=set)


def compile_module(module: nn.Module, settings: Settings) -> None:
    own: Any = vars(module).get("forward")
    override = own._override if _is_forward_of(own, module) else own
    vars(module)["forward"] = CompiledForward(module, settings, override)


class CompiledForward:
    """The `forward` of a compiled module. It compiles `override`, or else the class's method."""

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        override: Any = None,
        family: _Family | None = None,
    ) -> None:
        _follow_instances(type(module))
        self._module = module
        self._settings, self._override, self._family = settings, override, family or _Family()
        self._source: Any = None  # the function that `_compiled` was made from
        self._compiled: Any = None

    def rebuilt(self, module: nn.Module, override: Any) -> "CompiledForward":
        """One like this, for a copy of the module or for another function."""
        return CompiledForward(module, self._settings, override, self._family)

    @never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as a part of something larger
            if self._override is not None:
                return self._override(*args, **kwargs)
            return type(self._module).forward(self._module, *args, **kwargs)
        eager = self._eager()
        if eager != self._source:
            self._compiled, self._source = self._capture(eager), eager
        return self._compiled(*args, **kwargs)

    @never_a_frame
    def _eager(self) -> Any:
        if self._override is not None:
            return self._override
        return type(self._module).forward.__get__(self._module)

    @never_a_frame
    def _capture(self, eager: Any) -> Any:
        if not COMPILER.is_on:
            return eager
        from hotpass._capture.frames import capture

        return capture(eager, self._settings, self._family.history, self._family.codes)

    @property
    def __self__(self) -> nn.Module:
        """Not in `__dict__`, or `functools.wraps` would copy it to a function, and fool Dynamo."""
        return self._module

    @property
    def _hotpass_history(self) -> History:
        return self._family.history

    @property
    def __wrapped__(self) -> Any:
        """For libraries that take their own decorators off a `forward`."""
        return self._eager()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._eager())

    @property
    def __name__(self) -> str:
        return "forward"


def _is_forward_of(forward: object, module: object) -> bool:
    return isinstance(forward, CompiledForward) and forward.__self__ is module


def _follow_instances(cls: Any) -> None:
    """Has a class tell of what would leave a compiled instance with the wrong `forward`.

    A subclass would be less intrusive, but programs and libraries test a module's exact type. An
    instance that is not compiled behaves as before.
    """
    for name, extension in (
        ("__setattr__", _setting),
        ("__setstate__", _copying),
        ("_replicate_for_data_parallel", _replicating),
    ):
        present = getattr(cls, name, None)
        if present is not None and not hasattr(present, "_hotpass_follows"):
            original = present if name in vars(cls) else _inherited(cls, name)
            method = functools.wraps(present)(never_a_frame(extension(original)))
            vars(method)["_hotpass_follows"] = True
            setattr(cls, name, method)


def _inherited(cls: Any, name: str) -> Callable[..., Any]:
    """Looks the method up on each call, since a subclass may put a mixin behind `cls`."""

    @never_a_frame
    def method(self: nn.Module, *args: Any) -> Any:
        return getattr(super(cls, self), name)(*args)

    return method


def _setting(original: Callable[..., None]) -> Callable[..., None]:
    """`module.forward = other` compiles `other`."""

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and callable(value) and not _is_forward_of(value, self):
            own: Any = self.__dict__.get("forward")
            if _is_forward_of(own, self):
                value = own.rebuilt(self, value)
        original(self, name, value)

    return __setattr__


def _copying(original: Callable[..., None]) -> Callable[..., None]:
    """`copy.copy(module)` computes with the copy."""

    def __setstate__(self: nn.Module, state: Any) -> None:
        original(self, state)
        _adopt(self)

    return __setstate__


def _replicating(original: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """A replica of `nn.DataParallel` computes with its own weights."""

    def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
        replica = original(self)
        _adopt(replica)
        return replica

    return _replicate_for_data_parallel


def _adopt(copy: nn.Module) -> None:
    """Gives a shallow copy a `forward` of its own, in place of the original's."""
    own = vars(copy).get("forward")
    owner = getattr(own, "__self__", copy)
    if isinstance(own, CompiledForward) and owner is not copy and type(owner) is type(copy):
        vars(copy)["forward"] = own.rebuilt(copy, own._override)
