"""Replays a layer's side effects on an object that it is given, such as a key-value cache.

The layer must only call the object's methods, and never look at its attributes. Those calls are
recorded. For a later layer Dynamo traces the calls alone, with that layer's own index, so the
object changes as it would in eager. The layer graph serves that layer if they make the same nodes
and give the same results. The nodes that those results come from go into the layer graph, which
also returns the tensors that the object keeps. The others stay in the outer graph. A call may write
only into tensors that the calls have made, and those go into the layer graph too.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._guards import Source
from torch.fx import Node

from hotpass._capture.layers.effects import Effects
from hotpass._capture.layers.layer_guards import evaluate, move
from hotpass._capture.layers.outline import nodes_after
from hotpass._capture.layers.unused_arguments import is_hidden
from hotpass._capture.layers.values import Arguments, NotReusable, place_in, take_apart
from hotpass._compat.nodes import example, version
from hotpass._lowering.graph_tokens import same_tokens, spell


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    replayed: ReplayedEffects | None = vars(tx.output).get("hotpass_replay")
    if replayed is None or not replayed.is_recorded(function, tx):
        return original(function, tx, args, kwargs)
    return replayed.record(function, tx, args, kwargs)


@dataclass(frozen=True)
class _MethodCall:
    method: Any
    arguments: list[Any]  # each a recipe, or the source of a constant of the layer's own
    keywords: list[str]  # the names of the last ones
    tensors: dict[int, Any] = field(
        default_factory=dict
    )  # by their places in `ReplayedEffects._nodes`


class ReplayedEffects:
    """The recorded method calls of one call to the layer that Dynamo knows as `root`."""

    def __init__(self, output: Any, root: Source, context: Callable[[], Any]) -> None:
        self._output, self._root = output, root
        self._context, self._outer_context = context, context()
        self._asked: dict[VariableTracker, set[str]] = {}  # of each object, by the layer's code
        self._calls: list[_MethodCall] = []
        self._arguments: Sequence[Any] = ()
        self._common: list[Any] = []  # those of them that all layers have in common
        self.first_write = len(Effects(output).writes)  # how many came before the call
        self._lent: list[VariableTracker] = []  # the dicts among the calls' arguments
        self._own: list[Source] = []
        self._nodes: list[Node] = []  # all that were handed to a call, or made by one
        self._made: set[Node] = set()
        self._results: list[Any] = []
        self._returned: list[Node] = []
        self._written: list[VariableTracker] = []
        self._replayable = True
        self._outside: set[int] = (
            set()
        )  # the places of the nodes that are no part of the layer graph
        self._exported: list[int] = []  # and of those that it has to return
        self._spelled: list[Any] = []  # while the nodes were still in the graph

    @property
    def objects(self) -> list[VariableTracker]:
        """Those whose methods were called."""
        return [_receiver(call.method) for call in self._calls]

    @property
    def outside(self) -> list[Node]:
        return [self._nodes[place] for place in sorted(self._outside)]

    @property
    def exported(self) -> list[Node]:
        return [self._nodes[place] for place in self._exported]

    @contextlib.contextmanager
    def recording(self, arguments: Sequence[Any]) -> Iterator[None]:
        """Surrounds the trace of a layer. The objects of interest are those made by the frame."""
        self._arguments, self._common = arguments, Arguments.of(arguments).objects
        for value in self._common:
            is_object = type(value) is variables.UserDefinedObjectVariable and value.source is None
            if is_object and value in self._output.side_effects.store_attr_mutations:
                self._asked[value] = set()
        with self._activated(self):
            self._watch()
            try:
                yield
            finally:
                self._unwatch()

    def is_recorded(self, function: Any, tx: Any) -> bool:
        is_method = type(function) is variables.UserMethodVariable
        return is_method and _receiver(function) in self._asked and tx.output.is_root_tracer()

    def record(self, method: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = _MethodCall(method, [], list(kwargs))
        values = [*args, *kwargs.values()]
        call.arguments.extend(self._own_constant(v) or self._recipe(v, call) for v in values)
        pairs = zip(call.arguments, values, strict=True)
        given = [recipe if isinstance(recipe, Source) else value for recipe, value in pairs]
        self._unwatch()
        # When it is replayed, a call would not see what the layer has changed temporarily.
        effects = Effects(self._output)
        self._replayable &= not effects.visible_writes(
            self.first_write, self._arguments, self._asked
        )
        try:
            return self._run(call, given, tx)
        finally:
            self._watch()

    def replay(self, tx: Any, root: Source, inputs: Mapping[Node, Node]) -> "ReplayedEffects":
        """Runs the same calls for another layer, which has other `inputs` in place of ours.

        Its tensors get placeholders, of which two are identical only if the real ones would be.
        """

        def example_at(place: int) -> Any:
            node = self._nodes[place]
            return example(inputs[node]) if node in inputs else torch.ops.aten.alias(example(node))

        copy = ReplayedEffects(self._output, root, self._context)
        copy._asked, copy._outside, copy._exported = self._asked, self._outside, self._exported
        for call in self._calls:
            given = [
                move(recipe, {self._root: root})
                if isinstance(recipe, Source)
                else copy._follow(recipe, call, tx, example_at)
                for recipe in call.arguments
            ]
            copy._run(call, given, tx)
        return copy

    def wrote_to(self, variable: VariableTracker) -> bool:
        return any(variable is written for written in self._written)

    def are_sealed(self) -> bool:
        """Whether the layer's own code has seen nothing of what the calls may change."""
        attributes = self._output.side_effects.store_attr_mutations
        return all(self._asked[value].isdisjoint(attributes[value]) for value in self.objects)

    def divide(self, results: Sequence[Node]) -> None:
        """Decides which nodes go into the layer graph of a layer that returns `results`."""
        written = {node for node in self._touched() if not _is_only_read(node)}
        may_write = written <= self._made and all(example(node) is not None for node in written)
        needed, outside = {*results, *self._returned, *written}, set[Node]()
        for node in reversed(self._nodes):
            if node in self._made and node not in needed and outside.issuperset(node.users):
                outside.add(node)
        # An unused size of a tensor of the layer's is no reason to return that tensor.
        for node in self._unused_sizes():
            if all(x in self._nodes and x not in outside for x in node.all_input_nodes):
                outside.discard(node)
        reads_late = any(written.intersection(node.all_input_nodes) for node in outside)
        if not self._are_replayable() or not may_write or reads_late:
            raise NotReusable("it calls a method of an argument that cannot be traced on its own")
        self._outside = set(map(self._nodes.index, outside))
        self._exported, self._spelled = self._wanted(), list(self._tokens())

    def agree(self, other: "ReplayedEffects") -> bool:
        """Whether the layer graph that serves these calls serves the others too."""
        return (
            other._are_replayable()
            and same_tokens(self._spelled, other._tokens())
            and repr(self._results) == repr(other._results)  # 1 is not 1.0
            and set(other._wanted()) <= set(self._exported)
        )

    def hand_over(self, replacements: Sequence[Any]) -> None:
        """Puts the layer graph's outputs in place of the nodes in `exported`."""
        proxies = {node: new.proxy for node, new in zip(self.exported, replacements, strict=True)}
        for kept in self._kept():
            kept.proxy = proxies.get(kept.proxy.node, kept.proxy)
        for node in self.outside:
            self._output.graph._root.prepend(node)  # to the end, after the layer graph's call
            for old in proxies.keys() & node.all_input_nodes:
                node.replace_input_with(old, proxies[old].node)

    def erase(self) -> None:
        """Removes what `replay` has made, and the layer graph holds."""
        for place in reversed(range(len(self._nodes))):
            node = self._nodes[place]
            if place not in self._outside and (node in self._made or node.target is _placeholder):
                self._output.remove_node(node)

    def guard_own_constants(self) -> None:
        """Comes once it is known which guards the layer's own code has needed."""
        install_guard(*(source.make_guard(GuardBuilder.CONSTANT_MATCH) for source in self._own))

    def _run(self, call: _MethodCall, given: list[Any], tx: Any) -> Any:
        own = [value for value in given if isinstance(value, Source)]
        constants = {id(s): ConstantVariable.create(evaluate(tx, s)) for s in own}
        values = [constants.get(id(value), value) for value in given]
        count = len(values) - len(call.keywords)
        self._own += own
        self._calls.append(call)

        writes, last = Effects(self._output).writes, self._output.graph._root.prev
        first_write, was_replayable, self._replayable = len(writes), self._replayable, False
        with self._activated(None):
            keywords = dict(zip(call.keywords, values[count:], strict=True))
            result = call.method.call_function(tx, values[:count], keywords)
        self._replayable = was_replayable and self._context() == self._outer_context

        made = nodes_after(last)
        self._nodes += made
        self._made.update(made)
        self._written += writes[first_write:]
        try:  # a list could be kept on one side, and changed on the other
            self._results.append(take_apart(result, self._returned, lists=False))
        except NotReusable:
            self._replayable = False
        return result

    def _own_constant(self, value: Any) -> Source | None:
        """The source of a number or name in the layer that nothing has looked at so far."""
        if value.is_realized() or is_hidden(value) or value.peek_type() not in (int, str):
            return None
        source: Source = value.original_source()
        return source if source.name.startswith(f"{self._root.name}.") else None

    def _recipe(self, value: Any, call: _MethodCall) -> Any:
        """How to make an argument again: a place, a tuple or dict of recipes, or itself."""
        value = value.unwrap()
        if type(value) is TensorVariable:
            place = place_in(self._nodes, value.proxy.node)
            call.tensors[place] = value
            return place
        if type(value) is variables.TupleVariable:
            return tuple(self._recipe(item, call) for item in value.items)
        if any(value is argument.unwrap() for argument in self._common):
            return value
        if type(value) is variables.ConstDictVariable and value.source is None:
            self._lent.append(value)
            keys = [key.vt for key in value.items]
            if all(key.is_python_constant() for key in keys):
                recipes = [self._recipe(item, call) for item in value.items.values()]
                return dict(zip((key.as_python_constant() for key in keys), recipes, strict=True))
        if not value.is_realized():
            return self._recipe(value.realize(), call)
        self._replayable &= issubclass(type(value), ConstantVariable)
        return value

    def _follow(
        self, recipe: Any, call: _MethodCall, tx: Any, example_at: Callable[[int], Any]
    ) -> Any:
        follow = functools.partial(self._follow, call=call, tx=tx, example_at=example_at)
        if type(recipe) is tuple:
            return variables.TupleVariable(list(map(follow, recipe)))
        if type(recipe) is dict:
            items = {key: follow(item) for key, item in recipe.items()}
            self._lent.append(SourcelessBuilder.create(tx, items))
            return self._lent[-1]
        if type(recipe) is not int:
            return recipe
        like = call.tensors[recipe]
        if recipe == len(self._nodes):
            self._nodes.append(self._output.graph.call_function(_placeholder))
            self._nodes[-1].meta["example_value"] = example_at(recipe)
        proxy = torch.fx.Proxy(self._nodes[recipe], self._output.current_tracer)
        return like.clone(proxy=proxy, source=None)

    def _are_replayable(self) -> bool:
        """A dict that a call changes or keeps would be a way round the seal."""
        lent, reach = set(map(id, self._lent)), Effects(self._output).reach
        if not lent.isdisjoint(map(id, reach(self._written))):  # which is quicker to rule out
            return self._replayable and lent.isdisjoint(
                map(id, self._written + reach(self.objects))
            )
        return self._replayable

    def _kept(self) -> list[Any]:
        symbolic = (TensorVariable, variables.SymNodeVariable)
        reached = Effects(self._output).reach(self._written)
        return [value for value in reached if issubclass(type(value), symbolic)]

    def _wanted(self) -> list[int]:
        """The layer graph's nodes that the objects keep or the outer graph reads, by index."""
        wanted = {kept.proxy.node for kept in self._kept()}
        wanted.update(*(node.all_input_nodes for node in self.outside))
        return [
            i for i, node in enumerate(self._nodes) if node in wanted and i not in self._outside
        ]

    def _unused_sizes(self) -> list[Node]:
        """In the order of the graph."""
        kept, unused = {kept.proxy.node for kept in self._kept()}, list[Node]()
        for node in reversed(self._nodes):
            is_size = not isinstance(example(node), torch.Tensor) and node not in kept
            if is_size and all(user in unused for user in node.users):
                unused.insert(0, node)
        return unused

    def _touched(self) -> set[Node]:
        return {*self._nodes, *self._returned}.union(*(node.all_input_nodes for node in self._made))

    def _tokens(self) -> Iterator[Any]:
        names = {node: f"%{place}" for place, node in enumerate(self._nodes)}
        for place, node in enumerate(self._nodes):
            if node not in self._made:
                yield "given"
                continue
            is_outside = place in self._outside  # and so free to read what it likes
            inputs = {i: names.get(i, "other" if is_outside else i) for i in node.all_input_nodes}
            yield from spell((node.op, node.target, node.args, node.kwargs), inputs)
        yield from (names.get(node, node) for node in self._returned)

    @contextlib.contextmanager
    def _activated(self, replayed: "ReplayedEffects | None") -> Iterator[None]:
        state = vars(self._output)
        outer, state["hotpass_replay"] = state.get("hotpass_replay"), replayed
        try:
            yield
        finally:
            state["hotpass_replay"] = outer

    def _watch(self) -> None:
        attributes = self._output.side_effects.store_attr_mutations
        for value in self._asked.keys() & attributes.keys():
            attributes[value] = _Watched(attributes[value], self._asked[value])

    def _unwatch(self) -> None:
        attributes = self._output.side_effects.store_attr_mutations
        for value in self._asked:
            if isinstance(attributes.get(value), _Watched):  # unless Dynamo has copied them all
                attributes[value] = attributes[value].data


class _Watched(collections.UserDict[str, Any]):
    """The attributes of an object, which note in `asked` each name that is looked for."""

    def __init__(self, data: Any, asked: set[str]) -> None:
        self.data, self._asked = data, asked

    def __contains__(self, name: Any) -> bool:
        self._asked.add(name)
        return name in self.data

    def __getitem__(self, name: str) -> Any:
        self._asked.add(name)
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._asked.add(name)
        self.data[name] = value

    def __iter__(self) -> Iterator[str]:
        self._asked.update(self.data)
        return iter(self.data)


def _receiver(method: Any) -> Any:
    return method.self_args()[0].unwrap()


def _is_only_read(node: Node) -> bool:
    """Whether the node gives a value, into which nothing has written."""
    value = example(node)
    return version(node) == 0 if isinstance(value, torch.Tensor) else value is not None


def _placeholder() -> None:
    """The callee of a node that is in the graph only while a call is replayed."""
