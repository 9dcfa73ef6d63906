"""Python state that Dynamo would read wrongly, or would miss a change in."""

import collections
import functools
import inspect
import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import ChainedSource, is_from_global_source, is_from_local_source

from hotpass._capture.tracer.breaks import break_graph
from hotpass._capture.tracer.guards import guard_that
from hotpass._compat.nodes import example
from hotpass._support.location import is_editable, is_internal

_MUTABLE = (
    variables.BaseListVariable,
    variables.ConstDictVariable,
    variables.SetVariable,
    variables.UserDefinedObjectVariable,
)
_REGISTRY = re.compile(r"\._(modules|parameters|buffers|\w*hooks\w*)$|\.__dict__$")


def store_attribute(effects: Any, owner: Any, *_: Any) -> None:
    """Its instances would go on to show the old value."""
    if isinstance(owner, variables.UserDefinedClassVariable) and owner.source is not None:
        break_graph("Assignment to an attribute of a class", "Set it on an instance instead.")


def wrap_value(original: Callable[..., Any], builder: Any, value: object) -> Any:
    """Torch 2.16 traces a copy of a generator that has not begun, so that it never advances."""
    if type(value) is types.GeneratorType:
        return builder.wrap_user_defined(value)
    return original(builder, value)


def read_version(tensor: Any, tx: Any) -> None:
    if not is_internal(tx.f_code.co_filename):
        break_graph("Reading a tensor's _version", "A graph does not know the version.")


def read_history(tensor: Any, tx: Any) -> None:
    """Is told of each `grad_fn` that is read."""
    _guard_leaf(tensor.as_proxy().node)


def _guard_leaf(node: Any) -> None:
    """Dynamo does not guard on whether an input is a leaf."""
    argument, value = node.meta.get("grapharg"), example(node)
    if argument is not None and value.requires_grad and not isinstance(value, torch.nn.Parameter):
        name, is_leaf = argument.source.name, argument.example.is_leaf
        guard_that(lambda x: x.is_leaf == is_leaf, [name], f"{name}.is_leaf == {is_leaf}")


def call_cached(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """Dynamo ignores an `lru_cache`, which is right only if the function repeats its results."""
    cached = function.wrapper_obj
    if not hasattr(cached, "cache_info") or not hasattr(cached.__wrapped__, "__code__"):
        return original(function, tx, args, kwargs)
    nodes, draws = tx.output.graph.nodes, len(tx.output.random_calls)
    last = next(iter(reversed(nodes)), None)
    result = original(function, tx, args, kwargs)
    added = itertools.takewhile(lambda node: node is not last, reversed(nodes))
    targets = (node.target for node in added if node.op in ("call_function", "call_method"))
    names = (str(getattr(target, "__name__", target)) for target in targets)
    if len(tx.output.random_calls) > draws or any(map(_may_draw, names)):
        break_graph("A cached function that draws random numbers", "It must run only once.")
    given = [*function.self_args(), *args]
    is_own = is_editable(cached.__wrapped__.__code__.co_filename)
    is_plain = isinstance(result.realize(), (variables.ConstantVariable, variables.SymNodeVariable))
    if is_own and is_plain and all(map(_is_literal, [*given, *kwargs.values()])):
        named = {name: x.as_python_constant() for name, x in kwargs.items()}
        value = cached(*(x.as_python_constant() for x in given), **named)
        if variables.ConstantVariable.is_literal(value):
            return variables.ConstantVariable.create(value)
    return result


def _is_literal(variable: Any) -> bool:
    return isinstance(variable.realize(), variables.ConstantVariable)


@functools.cache
def _may_draw(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.partition(".")[0], None) if name[:2] != "__" else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def guard_objects(output: Any, *_: Any) -> None:
    """Is told of each finished graph."""
    effects = output.side_effects
    tracked = ((value, effects.id_to_variable.get(id(value))) for value in effects.keepalive)
    objects: list[tuple[Any, Any]]
    objects = [(v, x) for v, x in tracked if isinstance(x, _MUTABLE) and _is_from_caller(x.source)]
    _guard_distinct(output, objects)
    for value, variable in objects:
        if type(value) is collections.OrderedDict and not _REGISTRY.search(variable.source.name):
            _guard_order(variable.source.name, list(value))
    for node in output.graph.find_nodes(op="call_function", target=getattr):
        if node.args[1] == "is_leaf":
            _guard_leaf(node.args[0])


def _guard_order(name: str, keys: list[Any]) -> None:
    """Dynamo's own guard does not see `move_to_end`."""
    if len(keys) > 1 and all(map(variables.ConstantVariable.is_literal, keys)):
        guard_that(lambda items: list(items) == keys, [name], f"{name} has its keys in this order")


def _guard_distinct(output: Any, objects: list[tuple[object, Any]]) -> None:
    """The trace has assumed that a write into one object does not show in another of its type.

    The parts of one model are not compared with each other, which would slow every step.
    """
    effects, keywords = output.side_effects, inspect.getargs(output.root_tx.f_code).varkw
    kinds: dict[object, list[Any]] = collections.defaultdict(list)
    for value, variable in objects:
        if (name := variable.source.name) != f"L[{keywords!r}]":  # which is new at each call
            kinds[type(value), bool(_REGISTRY.search(name))].append(variable)
    names = set()
    for group in kinds.values():
        for written in filter(effects.is_modified, group):
            others = [x for x in group if x is not written and _may_meet(x.source, written.source)]
            names |= {x.source.name for x in (written, *others) if others}
    if names:
        guard_that(_are_distinct, sorted(names), "the objects that it changes are still distinct")


def _is_from_caller(source: Any) -> bool:
    """By now, an object that the frame has made has a source too."""
    return source is not None and (is_from_local_source(source) or is_from_global_source(source))


def _may_meet(first: Any, second: Any) -> bool:
    roots = [x.get_base() if isinstance(x, ChainedSource) else x for x in (first, second)]
    return roots[0] != roots[1] or "._modules[" not in first.name + second.name


def _are_distinct(*values: object) -> bool:
    return len(set(map(id, values))) == len(values)
