"""Traces a model once, however often a loop in a training step calls it.

The first call is traced as usual, and its nodes move into a graph of their own. A later call of the
same module is not traced if it has the same arguments apart from the tensors, and if nothing that
the module could see has changed. Dynamo's guards on the module then hold for it already.
"""

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import Node, Proxy

from hotpass._capture.layers.effects import Effects
from hotpass._capture.layers.outline import Span
from hotpass._capture.layers.values import Arguments, NotReusable
from hotpass._capture.tracer.steps import Step
from hotpass._compat.modes import Modes, backend_flags
from hotpass._compat.nodes import example
from hotpass._lowering.layer_graph import spec_of
from hotpass._step.repeats import RepeatedCall, Sizes

_CONTAINERS = (
    variables.BaseListVariable,
    variables.ConstDictVariable,
    variables.UserDefinedObjectVariable,
)


def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    run, step = functools.partial(original, module, tx, args, kwargs), Step.of(tx)
    if step.is_in_model or module.source is None or not _is_in_loop(tx):
        return run()
    if step.obstacle or hasattr(tx.speculation_log, "hotpass_repeats_obstacle"):
        return run()
    given = [*args, *kwargs.values()]
    arguments = Arguments.of(given)
    modes = Modes.current(), backend_flags(), len(tx.symbolic_torch_function_state.mode_stack)
    key = repr((id(module.value), len(args), list(kwargs), arguments.pattern, modes))
    for first in step.first_calls.get(key, ()) if step.has_begun else ():
        if (result := first.repeat(tx, arguments)) is not None:
            return result
    first = _FirstCall(tx, arguments)
    step.is_in_model = True
    try:
        result = run()
    finally:
        step.is_in_model = False
    if first.finish(tx, result, given):
        step.first_calls.setdefault(key, []).append(first)
    return result


def _is_in_loop(tx: Any) -> bool:
    """Whether a loop that seems to call backward is being traced. A wrong guess only costs time."""
    frames = [tx]
    while frames[-1].parent is not None:
        frames.append(frames[-1].parent)
    names = ["backward" in frame.f_code.co_names for frame in frames]
    for depth, frame in enumerate(frames if any(names) else ()):
        for start, head in enumerate(frame.instructions[: frame.instruction_pointer]):
            if (
                head.opname == "FOR_ITER"
                and frame.instruction_pointer <= frame.indexof[head.target]
            ):
                body = frame.instructions[start : frame.indexof[head.target]]
                if any(names[:depth]) or any(i.argval == "backward" for i in body):
                    return True
    return False


class _FirstCall:
    def __init__(self, tx: Any, arguments: Arguments) -> None:
        self._effects, self._span, self._arguments = Effects(tx.output), Span(tx.output), arguments
        self._first_write, self._deferred = len(self._effects.writes), self._effects.deferred()
        self._sizes = Sizes.as_given([example(node) for node in arguments.nodes])

    def finish(self, tx: Any, result: Any, given: list[Any]) -> bool:
        """Moves the call's nodes into a graph, and gives whether later calls can use that."""
        effects, span = self._effects, self._span
        if effects.visible_writes(self._first_write, given) or effects.deferred() != self._deferred:
            return False
        span.close(leaving_out=())
        held: list[Any] = effects.reach([result])
        tensors = [x for x in held if isinstance(getattr(x, "proxy", None), Proxy)]
        outputs = list(dict.fromkeys(x.proxy.node for x in tensors))
        # Not even an object that it has left alone: the caller may change that in the meantime.
        if self._arguments.objects or any(x is y for x in held for y in self._arguments.containers):
            return False
        try:
            span.check(outputs)
            _Cloner(tx, None).clone(result)  # to find out while the trace is still as it was
        except NotReusable:
            return False
        self._graph = span.outline(outputs, [])
        results = dict(zip(outputs, _add_call(tx, self._graph, span.inputs), strict=True))
        self._template = _Cloner(tx, results).clone(result)
        self._outputs = [results[node].proxy.node for node in outputs]
        for tensor in tensors:
            tensor.proxy = results[tensor.proxy.node].proxy
        span.erase()
        return True

    def repeat(self, tx: Any, arguments: Arguments) -> Any:
        writes = self._effects.visible_writes(self._first_write, ())
        if not all(
            isinstance(w.variable, variables.TensorVariable) and w.name == "grad" for w in writes
        ):
            return None
        own, others = self._arguments.nodes, arguments.nodes
        sizes = self._sizes.match([example(node) for node in others])
        shared = [node for node in self._span.inputs if node not in own]
        if sizes is None or any(node in shared for node in others):
            return None
        graph = self._graph
        if (graph.views and sizes.differ) or not all(map(graph.can_take, map(example, others))):
            return None
        if any(sizes.changes(example(node)) for node in shared if spec_of(example(node))):
            return None
        inputs = [
            others[own.index(node)] if node in own else self._size(tx, node, sizes, arguments)
            for node in self._span.inputs
        ]
        if None in inputs or not sizes.take_over_guards():
            return None
        results = _add_call(tx, RepeatedCall(self._graph, sizes), inputs)
        return _Cloner(tx, dict(zip(self._outputs, results, strict=True))).clone(self._template)

    def _size(self, tx: Any, node: Node, sizes: Sizes, arguments: Arguments) -> Any:
        """What the later call has in place of an input that is not one of its arguments."""
        if not sizes.changes(example(node)):
            return node
        wanted = sizes.of(example(node)).node.expr
        for operand in arguments.operands:
            for axis, size in enumerate(getattr(example(operand.proxy.node), "shape", ())):
                if isinstance(size, torch.SymInt) and size.node.expr == wanted:
                    index = variables.ConstantVariable.create(axis)
                    return operand.call_method(tx, "size", [index], {}).as_proxy().node
        return None


def _add_call(tx: Any, callee: Any, inputs: list[Any]) -> list[Any]:
    given = tuple(Proxy(node, tx.output.current_tracer) for node in inputs)
    results: Any = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", callee, given, {}))
    return list(results.items)


class _Cloner:
    """Copies the objects that a call has made, with other tensors in them."""

    def __init__(self, tx: Any, tensors: Mapping[Node, Any] | None) -> None:
        self._effects, self._tensors = tx.output.side_effects, tensors
        self._output = tx.output
        self._clones: dict[int, Any] = {}

    def clone(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self.clone, x))
        if type(x) in (dict, collections.OrderedDict):
            items = copy.copy(x)
            items.update((key, self.clone(value)) for key, value in x.items())
            return items
        if not issubclass(type(x), variables.VariableTracker) or not x.is_realized():
            return x
        x = x.unwrap()
        if isinstance(x, variables.TensorVariable):
            return x if self._tensors is None else self._tensors[x.proxy.node]
        if not any(_is_new(part) or part.is_tensor() for part in self._parts_of(x)):
            return x
        if id(x) not in self._clones:
            self._clones[id(x)] = copy.copy(x)
            self._fill(self._clones[id(x)], x)
        return self._clones[id(x)]

    def _parts_of(self, x: Any) -> list[Any]:
        parts = Effects(self._output).reach([x])
        return (
            [] if x.source is not None and not _is_new(x) else [p for p in parts if p.is_realized()]
        )

    def _fill(self, clone: Any, x: Any) -> None:
        if not isinstance(x, _CONTAINERS):
            raise NotReusable(f"its result holds a {type(x).__name__}")
        for name, value in vars(x).items():
            # Dynamo makes its view of `__dict__` again when it needs one.
            vars(clone)[name] = None if name == "dict_vt" else self.clone(value)
        clone.mutation_type = copy.copy(x.mutation_type)
        if isinstance(x.mutation_type, AttributeMutationNew):
            self._effects.id_to_variable[id(clone)] = clone
            self._effects.keepalive.append(clone)
            for name in ("store_attr_mutations", "attr_mutation_kinds"):
                if x in (stores := getattr(self._effects, name, {})):
                    stores[clone] = self.clone(stores[x])


def _is_new(variable: Any) -> bool:
    return isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew))
