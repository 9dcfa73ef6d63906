"""Corrects what the tracers of older releases of torch get silently wrong."""

import collections
import functools
import inspect
import math
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, VariableTracker

from hotpass._capture.tracer.breaks import break_graph
from hotpass._capture.tracer.guards import guard_that
from hotpass._compat.nodes import example, has_second_name

_METHODS = (types.FunctionType, property, classmethod, staticmethod)


def collect_intermediates(
    original: Callable[..., Any], tx: Any, tracer: Any, outputs: Any, *rest: Any
) -> Any:
    """A custom function's forward also returns all its intermediates, in case they are needed.

    One that is the result itself, before a write in place, would take the result's gradient.
    """
    intermediates = original(tx, tracer, outputs, *rest)
    if tracer.source_target != "autograd.Function":
        return intermediates
    results = {id(example(x.as_proxy().node)) for x in outputs if x.is_tensor()}
    return [x for x in intermediates if id(example(x.as_proxy().node)) not in results]


def trace_forward(
    original: Callable[..., Any],
    function: Any,
    tx: Any,
    ctx: Any,
    tracer: Any,
    args: Any,
    *rest: Any,
) -> Any:
    """Of a custom function. Dynamo drops `mark_dirty`, and one gradient of a repeated input."""
    tensors = [example(x.as_proxy().node) for x in args if x.is_tensor()]
    trained = [id(x) for x in tensors if x.requires_grad]
    if len(set(trained)) < len(trained):
        break_graph("A custom function that gets one tensor twice", "It needs a newer torch.")
    result = original(function, tx, ctx, tracer, args, *rest)
    if "dirty_tensors" in tx.output.side_effects.store_attr_mutations.get(ctx, ()):
        break_graph("A custom function that calls mark_dirty", "It needs a newer torch.")
    return result


def class_attribute(original: Callable[..., Any], cls: Any, tx: Any, name: str) -> Any:
    """Dynamo takes a literal on a class, an empty list included, for a constant with no guard."""
    value = inspect.getattr_static(cls.value, name, cls)
    if cls.source and not name.startswith("__") and ConstantVariable.is_literal(value):
        return VariableTracker.build(tx, value, AttrSource(cls.source, name))
    return original(cls, tx, name)


def guard_method(owner: Any, tx: Any, name: str) -> None:
    """Is told of each attribute that is read. Dynamo would not guard a module's bound method."""
    if owner.source is None or not isinstance(owner.value, torch.nn.Module):
        return
    method = vars(owner.value).get(name)
    if isinstance(method, types.MethodType):
        function, is_own = method.__func__, method.__self__ is owner.value

        def is_same(module: Any) -> bool:
            now = vars(module).get(name)
            return getattr(now, "__func__", None) is function and (now.__self__ is module) == is_own  # type: ignore[union-attr]

        guard_that(is_same, [owner.source.name], f"{owner.source.name}.{name} is the same method")


def guard_forward(module: Any, tx: Any, *_: Any) -> None:
    """Is told of each call of a module. Dynamo would miss an edit of its `forward` in place, and
    an assignment to its `__class__`."""
    forward = inspect.getattr_static(type(module.value), "forward", None)
    if not hasattr(tx.output, "hotpass_forwards"):
        tx.output.hotpass_forwards = _Forwards()
        guard_that(tx.output.hotpass_forwards.are_unedited, [], "no forward has been edited")
    tx.output.hotpass_forwards.classes.append((weakref.ref(module.value), type(module.value)))
    if isinstance(forward, types.FunctionType) and not forward.__module__.startswith("torch."):
        tx.output.hotpass_forwards.add(forward)


class _Forwards:
    def __init__(self) -> None:
        self._seen: dict[types.FunctionType, tuple[object, ...]] = {}
        self.classes: list[tuple[weakref.ref[object], type]] = []

    def add(self, f: types.FunctionType) -> None:
        self._seen[f] = (f.__code__, f.__defaults__, f.__kwdefaults__)

    def are_unedited(self) -> bool:
        for module, kind in self.classes:
            if type(found := module()) is not kind and found is not None:
                return False
        return all(
            f.__code__ is code and f.__defaults__ is defaults and f.__kwdefaults__ is keywords
            for f, (code, defaults, keywords) in self._seen.items()
        )


def guard_lookup(owner: Any, tx: Any, name: str) -> None:
    """Dynamo would miss a method that is replaced, and an attribute that comes to hide another."""
    kind = type(owner.value)
    if owner.source is None or name.startswith("__") or kind.__module__.startswith("torch."):
        return
    home = next((k for k, base in enumerate(kind.__mro__) if name in vars(base)), None)
    if home is not None and not kind.__mro__[home].__module__.startswith("torch."):
        if not hasattr(tx.output, "hotpass_lookups"):
            tx.output.hotpass_lookups = _Lookups()
            guard_that(tx.output.hotpass_lookups.are_unchanged, [], "no class has been edited")
        is_method = isinstance(vars(kind.__mro__[home])[name], _METHODS)
        tx.output.hotpass_lookups.add(kind.__mro__[: home + is_method], name)
    has_dict = kind.__dictoffset__ != 0 and not isinstance(owner.value, (type, torch.nn.Module))
    if has_dict and name not in object.__getattribute__(owner.value, "__dict__"):
        absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
        install_guard(owner.source.make_guard(absent))


class _Lookups:
    """What some classes have under some names, or that they have nothing."""

    def __init__(self) -> None:
        self._seen: set[tuple[type, str]] = set()
        self._tables: list[Any] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def add(self, classes: tuple[type, ...], name: str) -> None:
        for cls in classes:
            if (cls, name) not in self._seen:
                self._seen.add((cls, name))
                self._tables.append(vars(cls))
                self._names.append(name)
                self._values.append(vars(cls).get(name))

    def are_unchanged(self) -> bool:
        found = map(types.MappingProxyType.get, self._tables, self._names)
        return all(map(operator.is_, found, self._values))


def guard_presence(module: Any, tx: Any, name: str) -> None:
    """Dynamo does not guard on whether a Python module has an attribute."""
    if module.source is not None and not module.is_torch:
        install_guard(AttrSource(module.source, name).make_guard(GuardBuilder.HASATTR))


def guard_missing_key(items: Any, tx: Any, key: Any) -> None:
    """Nor does it guard on a key whose `KeyError` the code catches."""
    if key not in items:
        items.install_dict_contains_guard(tx, [key])


def guard_sign_of_zero(builder: Any, guard: Any, *_: Any, **__: Any) -> None:
    """Is told of each guard on a constant. That on 0.0 would pass for -0.0."""
    value = builder.get(guard)
    if type(value) is float and value == 0:
        sign = math.copysign(1, value)
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda x: type(x) is float and math.copysign(1, x) == sign,
            [f"{builder.arg_ref(guard)} has the sign of {value}"],
            guard.user_stack,
        )


def keep_maxlen(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Dynamo takes each `deque` that it is given for one with no limit."""
    variable = original(builder, value)
    if type(value) is collections.deque and value.maxlen is not None:
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def register_hook(original: Callable[..., Any], tensor: Any, tx: Any, *args: Any) -> Any:
    """`y.contiguous()` may be `y` itself. Its hook would miss the uses under the other name."""
    if tensor.source is None and has_second_name(tensor.as_proxy().node):
        break_graph("A hook on a tensor that has two names", "It needs a newer torch.")
    return original(tensor, tx, *args)


class _AlreadyBegun(dict[Any, Any]):
    """An optimizer's state that claims to have every parameter."""

    def __contains__(self, parameter: object) -> bool:
        return True


def set_capturable(original: Callable[..., None], optimizer: Any, tx: Any) -> None:
    """Dynamo traces with `capturable=True`, and would leave that set in the user's optimizer."""
    real = optimizer.value
    state, real.state = real.state, _AlreadyBegun(real.state)
    try:
        original(optimizer, tx)
    finally:
        real.state = state
    source = optimizer.source and AttrSource(optimizer.source, "param_groups")
    for group in VariableTracker.build(tx, real.param_groups, source).realize().items:
        for key, value in group.items.items():
            if key.vt.as_python_constant() == "capturable":
                group.original_items[key.vt] = value  # or a write to the group would store it


def call_optimizer(
    original: Callable[..., Any], optimizer: Any, tx: Any, name: str, *args: Any
) -> Any:
    """New state is made for real while tracing. As `capturable`, its step count is on the GPU."""
    real = optimizer.value
    if name != "_init_group" or not hasattr(real, name):
        return original(optimizer, tx, name, *args)
    own = real._init_group

    def init_group(group: dict[str, Any], *lists: Any, **keywords: Any) -> Any:
        del real._init_group
        if "capturable" in group and not any(p.is_cpu for p in group["params"]):
            group = {**group, "capturable": True}
        return own(group, *lists, **keywords)

    real._init_group = init_group
    try:
        return original(optimizer, tx, name, *args)
    finally:
        vars(real).pop("_init_group", None)


def rebuild_size(original: Callable[..., Any], tracer: Any, size: Any, *out: Any) -> Any:
    """A size that no traced operator has made, such as a stride, is built again from its symbols.

    Torch would hand all the terms of a sum or a product to an operator that takes two.
    """
    is_long = isinstance(size, (sympy.Add, sympy.Mul)) and len(size.args) > 2
    if is_long and size not in tracer.sympy_expr_tracker:
        size = size.func(size.func(*size.args[:-1]), size.args[-1], evaluate=False)
    return original(tracer, size, *out)
