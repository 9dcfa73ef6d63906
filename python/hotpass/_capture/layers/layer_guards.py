"""Decides whether one module would be traced the way another one was.

Dynamo's guards list what a trace has read from a module: the types, constants, hooks and keys in
it. They are turned into one function that takes a snapshot of those from any module. Two modules
match if their snapshots do. That is tested while tracing, and again before every call.

The function runs on layers that may never read those things themselves, so it must not write. It
stops at the first object of another type, and goes round whatever makes a missing part on demand.
"""

import contextlib
import dataclasses
import inspect
import itertools
import operator
import re
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard, make_dupe_guard
from torch._dynamo.source import AttrSource, GenericAttrSource, TypeSource
from torch._guards import ChainedSource, Guard, Source
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hotpass._capture.layers.values import NotReusable
from hotpass._capture.source_names import readable

_BY_TYPE = {"TYPE_MATCH", "TENSOR_MATCH", "NONE_MATCH", "NOT_NONE_MATCH", "NO_TANGENT_MATCH"}
# `TensorSpec` compares these while tracing, and Dynamo guards on them for every layer.
_BY_SPEC = {"DTENSOR_SPEC_MATCH", "TENSOR_SUBCLASS_METADATA_MATCH"}
_BY_VALUE = {"BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH"}
_BY_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_BY_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "ORDERED_DICT_KEYS_MATCH"}
_BY_MEMBER = {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"}
_BY_CODE = {"CLOSURE_MATCH", "FUNCTION_CODE_MATCH"}
_METHODS = (types.MethodType, types.MethodWrapperType)


class Snapshot(NamedTuple):
    values: tuple[Any, ...]  # to be equal in modules that match
    objects: tuple[Any, ...]  # to be identical
    visited: tuple[Any, ...]  # everything on the way to them


class _OtherType(Exception):
    """Its argument is the variable of the reader that holds the object."""


class LayerGuards:
    """What the trace of `module`, which Dynamo knows as `root`, has depended on.

    The floats at `inputs` go into the layer graph, so a guard on their type leaves them free.
    """

    def __init__(self, module: Any, root: Source, output: Any, inputs: Collection[Source]) -> None:
        reader = self._reader = _ReaderWriter(module, root)
        for guard in _guards_on(root, output):
            if guard.originating_source not in inputs or guard.create_fn_name() != "TYPE_MATCH":
                reader.add(guard)
        # Dynamo has no guards on the layers inside this one that it did not trace.
        self._inner = [
            (reader.slot(source), guards)
            for source, guards in _untraced_layers(output)
            if root.name in source.name
        ]
        # Dynamo's own guards compare these.
        self._tensors = {source: reader.slot(source) for source in reader.tensors}
        self._read: Callable[[Any], Snapshot] = reader.function()

    def snapshot(self, module: Any) -> Snapshot:
        own = self._read(module)
        if not self._inner:
            return own
        parts = [own, *(guards.snapshot(own.visited[slot]) for slot, guards in self._inner)]
        return Snapshot(*(tuple(itertools.chain(*field)) for field in zip(*parts, strict=True)))

    def compare(self, module: Any, traced: Snapshot) -> Snapshot:
        """The snapshot of `module`. Raises `NotReusable` unless it matches `traced`."""
        try:
            snapshot = self.snapshot(module)
            if snapshots_match(snapshot, traced):
                return snapshot
            where = self._reader.first_difference(snapshot, traced)
        except _OtherType as error:
            where = self._reader.path(error.args[0])
        except Exception:  # it lacks something that was read
            where = ""
        raise NotReusable(f"it differs in {where or 'its attributes'}")

    def tensors_of(self, snapshot: Snapshot) -> list[tuple[Any, Source]]:
        """The tensors in a snapshot, each with the source of the traced layer's counterpart."""
        return [(snapshot.visited[slot], source) for source, slot in self._tensors.items()]


def _guards_on(root: Source, output: Any) -> list[Guard]:
    """The guards that read from under `root`, other than those that compare layers."""
    name = root.name
    return [
        guard
        for guard in output.guards
        if (name in guard.name or _is_alias_of(name, guard))
        and not isinstance(getattr(guard.create_fn, "__self__", None), MatchingLayersGuard)
    ]


def _is_alias_of(name: str, guard: Guard) -> bool:
    other = getattr(guard.create_fn, "keywords", {}).get("source_b")
    return other is not None and name in other.name


def _untraced_layers(output: Any) -> list[tuple[Source, LayerGuards]]:
    layers: list[tuple[Source, LayerGuards]] = vars(output).setdefault("hotpass_untraced", [])
    return layers


def snapshots_match(first: Snapshot, second: Snapshot) -> bool:
    return first.values == second.values and all(map(operator.is_, first.objects, second.objects))


def reader_of(source: Source, module: Any, root: Source) -> Callable[[Any], Any]:
    """Reads from any module what lies at `source` in this one. Gives None where that fails."""
    try:
        reader = _ReaderWriter(module, root)
        slot, read = reader.slot(source), reader.function()
    except Exception:
        return lambda other: None

    def value_in(other: Any) -> Any:
        with contextlib.suppress(Exception):
            return read(other).visited[slot]

    return value_in


def guard_alias(builder: Any, value: object) -> None:
    """Fills a gap in Dynamo's guards: a part of a layer that was first met as a global has none."""
    effects = builder.tx.output.side_effects
    if value in effects and "._modules[" in builder.source.name:
        known_as = effects[value].source
        if known_as != builder.source and not make_dupe_guard(builder.source, known_as):
            sources = filter(None, (builder.source, known_as))
            install_guard(*(source.make_guard(GuardBuilder.ID_MATCH) for source in sources))


class MatchingLayersGuard:
    """A guard that the layers which were not traced still match the one that was."""

    def __init__(self, guards: LayerGuards, traced: Source) -> None:
        self._guards = guards
        self._names = {traced.name: None}
        install_guard(traced.make_guard(self.install))

    def add(self, output: Any, layer: Source) -> None:
        self._names[layer.name] = None
        _untraced_layers(output).append((layer, self._guards))

    def install(self, builder: Any, guard: Guard) -> None:
        description = f"the layers that share the trace of {guard.name} still match it"
        # At the root, since Dynamo may skip the guards on a module whose dicts it finds unchanged.
        scope = {**_get_closure_vars(), "___layers_match": self.check}
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___layers_match({', '.join(self._names)})"], [description], closure_vars=scope
        )

    def check(self, *layers: Any) -> bool:
        try:
            first, *others = map(self._guards.snapshot, layers)
            return all(snapshots_match(first, other) for other in others)
        except Exception:  # something that was read is no longer there
            return False


class _ReaderWriter:
    """Writes the function that takes a `Snapshot`, with one line for each source."""

    def __init__(self, module: Any, root: Source) -> None:
        self.tensors: dict[Source, None] = {}
        self._root = root
        self._scope: dict[str, Any] = {
            **_get_closure_vars(),
            "Snapshot": Snapshot,
            "OtherType": _OtherType,
        }
        self._example: dict[str, Any] = {"layer": module}  # each variable's value in `module`
        self._variables: dict[str, str] = {root.name: "layer"}
        self._lines: dict[str, str] = {}  # the variable that each piece of code is assigned to
        self._values: dict[str, None] = {}
        self._objects: dict[str, None] = {}
        self._typed = {"layer"}  # the variables that must have the types that they have in `module`
        self._searched: set[int] = set()  # the modules whose methods have been added
        self._add_methods("layer")

    def function(self) -> Any:
        fields = (self._values, self._objects, self._example)
        snapshot = ", ".join(f"({''.join(f'{item}, ' for item in field)})" for field in fields)
        lines = []
        for code, variable in {"layer": "layer", **self._lines}.items():
            lines.append(f"{variable} = {code}")
            if variable in self._typed:
                kind = self._constant(type(self._example[variable]))
                lines.append(f"if type({variable}) is not {kind}: raise OtherType({variable!r})")
        body = "\n  ".join([*lines, f"return Snapshot({snapshot})"])
        exec(f"def read(layer):\n  {body}", self._scope)
        return self._scope["read"]

    def slot(self, source: Source) -> int:
        variable = self._variable(source)
        return list(self._example).index(variable)

    def path(self, code: str) -> str:
        """Where in the layer a piece of the function looks, as a user would write it."""
        names = {variable: name for name, variable in self._variables.items()}
        found = next(filter(names.__contains__, re.findall(r"\bv\d+", code)), None)
        return readable(names[found].replace(self._root.name, "self")) if found else ""

    def first_difference(self, first: Snapshot, second: Snapshot) -> str:
        values = zip(self._values, map(operator.eq, first.values, second.values), strict=False)
        objects = zip(self._objects, map(operator.is_, first.objects, second.objects), strict=False)
        return next((self.path(code) for code, same in (*values, *objects) if not same), "")

    def add(self, guard: Guard) -> None:
        """Reads what `guard` tests in the module."""
        source, kind = guard.originating_source, guard.create_fn_name()
        details = getattr(guard.create_fn, "keywords", {})
        sources = [s for s in (source, details.get("source_b")) if s and self._root.name in s.name]
        if kind in _BY_SPEC:
            return
        if (instance := self._instance_behind(sources[0])) is not None:
            self._typed.add(self._variable(instance))
        elif kind == "DUPLICATE_INPUT" and len(sources) == 2:
            self._values[" is ".join(map(self._variable, sources))] = None
        elif kind == "HASATTR" and "attr" not in details and isinstance(source, AttrSource):
            self._add_presence(self._variable(source.base), source.member)
        else:
            self._add_test(sources[0], kind, details)

    def _add_test(self, source: Source, kind: str, details: dict[str, Any]) -> None:
        name = self._variable(source)
        value = self._example[name]
        if isinstance(value, types.FunctionType):  # Dynamo may leave its defaults unguarded
            self._values[f"({name}.__defaults__, {name}.__kwdefaults__)"] = None
        if kind in _BY_LENGTH:
            self._values[f"len({name})"] = None
        elif kind in _BY_MEMBER:
            self._typed.add(name)
            self._values[f"{self._constant(details['key'])} in {name}"] = None
        elif kind == "HASATTR":
            self._add_presence(name, details["attr"])
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self._values[f"{details['attr']!r} in {self._fields(name)}"] = None
        elif kind in _BY_CODE:
            self._objects[f"getattr({name}, '__code__', {name})"] = None
        elif kind in _BY_TYPE | _BY_VALUE | _BY_KEYS:
            self._typed.add(name)
            # A number that is guarded by its type alone is symbolic, and may be guarded there.
            if kind in _BY_VALUE or isinstance(value, (int, float)):
                self._values[name] = None
            elif isinstance(value, Mapping):  # Dynamo records apart whether their order matters
                self._values[f"tuple({name})"] = None
            elif kind == "TENSOR_MATCH" or is_traceable_wrapper_subclass(value):
                self.tensors[source] = None
        else:
            self._objects[name] = None

    def _add_presence(self, name: str, member: str) -> None:
        self._typed.add(name)
        if member in fields_of(self._example[name]):
            self._values[f"{member!r} in {self._fields(name)}"] = None
        else:
            self._values[f"hasattr({name}, {member!r})"] = None

    def _add_methods(self, name: str) -> None:
        """Dynamo may call a bound method, such as one that a module holds, without any guard."""
        value = self._example[name]
        if isinstance(value, types.MethodType):
            owner = self._assign(f"{name}.__self__")
            self._typed.update((name, owner))
            self._objects[f"{name}.__func__"] = None
        elif isinstance(value, torch.nn.Module) and id(value) not in self._searched:
            self._searched.add(id(value))
            for member, field in vars(value).items():
                if isinstance(field, _METHODS):
                    method = self._assign(f"{self._fields(name)}[{member!r}]")
                    if isinstance(field, types.MethodWrapperType):
                        self._objects[method] = None

    def _instance_behind(self, source: Source) -> Source | None:
        """The object on whose class `source` lies. Whatever has that class has that source."""
        instance = None
        while isinstance(source, ChainedSource) and source.name not in self._variables:
            instance = source.base if isinstance(source, TypeSource) else instance
            source = source.base
        return instance

    def _variable(self, source: Any) -> str:
        if source.name not in self._variables:
            self._variables[source.name] = self._assign(self._code(source))
        return self._variables[source.name]

    def _code(self, source: Any) -> str:
        """Reads `source` from its base, and fails if it is not there yet."""
        base = self._variable(source.base)
        owner, template = self._example[base], source._name_template
        self._typed.add(base)
        if isinstance(source, (AttrSource, GenericAttrSource)):
            member = source.member
            descriptor = inspect.getattr_static(type(owner), member, None)
            if isinstance(descriptor, types.MemberDescriptorType):
                return f"{self._constant(descriptor.__get__)}({base})"
            if member in fields_of(owner) and not inspect.isdatadescriptor(descriptor):
                field = f"{self._fields(base)}[{member!r}]"
                if type(owner).__getattribute__ is object.__getattribute__:
                    return field
                self._assign(field)
        elif template.startswith(("{0}[", "dict.__getitem__(")) and _may_fill(owner):
            base = f"{self._constant(_entries)}({base})"
        code: str = template.format(base)
        return code.replace(self._root.name, "layer")  # a key may have a source too

    def _fields(self, name: str) -> str:
        return self._assign(f"{name}.__dict__")

    def _assign(self, code: str) -> str:
        """The variable that holds the value of `code`."""
        if code in self._example:
            return code
        if code not in self._lines:
            variable = self._lines[code] = f"v{len(self._lines)}"
            self._example[variable] = eval(code, self._scope, self._example)
            self._add_methods(variable)
        return self._lines[code]

    def _constant(self, value: object) -> str:
        name = f"constant{len(self._scope)}"
        self._scope[name] = value
        return name


def fields_of(value: object) -> Mapping[str, Any]:
    """The `__dict__` of an instance, found without running any code of its own."""
    with contextlib.suppress(AttributeError):
        fields = object.__getattribute__(value, "__dict__")
        if isinstance(fields, dict):
            return fields
    return {}


def _may_fill(container: object) -> bool:
    """Whether looking up a key could add it."""
    return isinstance(container, Mapping) and type(container) not in (dict, OrderedDict)


def _entries(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(dict.items(mapping) if isinstance(mapping, dict) else mapping)


def evaluate(tx: Any, source: Source) -> Any:
    """What lay at `source` when the frame began."""
    return eval(source.name, {"L": tx.output.local_scope, "G": tx.output.global_scope})


def move(source: Any, moved: dict[Source, Source]) -> Source:
    """`source`, with the parts that are keys of `moved` replaced."""
    if source not in moved:
        fields = {f.name: getattr(source, f.name) for f in dataclasses.fields(source)}
        parts = {name: move(s, moved) for name, s in fields.items() if isinstance(s, Source)}
        moved[source] = dataclasses.replace(source, **parts) if parts else source
    return moved[source]
